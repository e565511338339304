"""Private names of torch's tensors, autograd nodes and state dicts."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

# `torch.compile(module)` puts this before the names inside the module. No public function takes it off.
COMPILED_PREFIX = "_orig_mod."

# How the key of a module's `get_extra_state()` ends in a state dict. torch's own constant for it is private.
EXTRA_STATE_SUFFIX = "_extra_state"

# The autograd node of `cross_entropy` and `nll_loss` on (rows, classes) scores has already added up the weight of the
# targets that count. The public way is to add it up again, which takes several more operators in each step.
NLL_LOSS_NODE = "NllLossBackward0"
saved_total_weight = attrgetter("_saved_total_weight")

# Copying many tensors into one flat tensor and back, in one call each. The public `parameters_to_vector` and
# `vector_to_parameters` loop in Python, and the latter rebinds the tensors instead of filling them.
flatten_dense_tensors = torch._utils._flatten_dense_tensors
unflatten_dense_tensors = torch._utils._unflatten_dense_tensors
foreach_copy_ = torch._foreach_copy_


def is_dtensor(tensor: Tensor) -> bool:
    """Whether the tensor is a DTensor. Importing that class for `isinstance` would cost every run half a second."""
    return hasattr(tensor, "_local_tensor")


def local_tensor(tensor: Tensor) -> Tensor:
    """Return a DTensor's own shard, or a plain tensor as it is.

    The public `to_local()` goes through autograd, so its result cannot be changed in place while gradients are on.
    """
    return getattr(tensor, "_local_tensor", tensor)


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Return where this rank's shard begins in each dimension. torch tells this only to its own checkpoint code."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets)
