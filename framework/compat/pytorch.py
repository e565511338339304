"""What torch keeps private about its operations, tensors, modules, optimizers and tracing tools.

What a training step calls is an alias and not a function, so that the step does not pay for a wrapper.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode  # noqa: F401
from torch.autograd.graph import Node, _engine_run_backward
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: F401

# Called as `run_backward((scalar,), (gradient,), False, False, ())`, this is `scalar.backward(gradient)` without the
# checks in Python, which take a tenth of a small model's backward pass.
run_backward = partial(_engine_run_backward, allow_unreachable=True, accumulate_grad=True)

# Each is one operation on a list of tensors. torch's optimizers are built on these, but they have no public names.
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm

# The kernels of `fused=True`. Only here can a caller give `grad_scale` and `found_inf` without a GradScaler.
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_

# The kernel of `GradScaler.update`, whose public form insists on unscaling the gradients in a pass of its own.
update_loss_scale_ = torch._amp_update_scale_

# Returns an optimizer's two tables of step hooks. torch can register such a hook, but not say whether there is one.
step_hooks = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")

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

# Returns whether an operation that a dispatch mode sees writes to an argument, which only its schema says.
mutates_arguments = attrgetter("_schema.is_mutable")


def loss_reduction(node: Node | None) -> str | None:
    """Return "none", "mean" or "sum" if this autograd node is one of torch's losses. Only the node remembers that."""
    number = getattr(node, "_saved_reduction", None)
    return None if number is None else ("none", "mean", "sum")[number]


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that `optimizer.step()` was never called, as is so when kernels update it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


@contextmanager
def optimizers_without_dynamo() -> Iterator[None]:
    """Let optimizers be constructed without importing torch's compiler, which takes as long as importing torch.

    `Optimizer.add_param_group` has a decorator that imports the compiler only to hide the method from it.
    """
    decorated = Optimizer.add_param_group
    Optimizer.add_param_group = inspect.unwrap(decorated)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.add_param_group = decorated  # type: ignore[method-assign]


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


def is_dropout(module: nn.Module) -> bool:
    """Return whether a module is one of torch's dropout layers, whose common base class is private."""
    return isinstance(module, nn.modules.dropout._DropoutNd)


def is_compiled(module: nn.Module) -> bool:
    """Return whether `torch.compile(module)` made this module, or `module.compile()` was called on it."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def compile_in_place(module: nn.Module, **options: Any) -> None:
    """Do what `module.compile(**options)` does, also for torch's own classes, which that skips in silence."""
    if type(module).forward.__module__.startswith("torch.nn."):
        module._compiled_call_impl = torch.compile(partial(_call, module), **options)
    else:
        module.compile(**options)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Give the compiler a frame outside torch's own code, which is where it starts to trace."""
    return module._call_impl(*args, **kwargs)


def persistent_buffer_slots(model: nn.Module) -> list[tuple[dict[str, Tensor | None], str]]:
    """List the buffers of the state dict, each as its module's live table of buffers and its key in that table.

    Only `state_dict()` tells publicly which buffers persist, and a user's hooks may rename or copy its entries.
    """
    return [
        (module._buffers, name)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not buffer.is_meta and name not in module._non_persistent_buffers_set
    ]


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Return whether a hook waits for the parameter's gradient. torch can register one, but not list them."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


class EagerDispatchMode(TorchDispatchMode):
    """A mode whose `__torch_dispatch__` sees every operation, and whose use does not import torch's compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To hide the mode from the compiler, torch would import the compiler.


def is_view(tensor: Tensor) -> bool:
    """Return whether autograd treats the tensor as a view of another. torch has no public test for that."""
    return tensor._base is not None
