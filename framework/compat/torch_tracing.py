"""torch's tools for watching and simulating operations. They are widely used, but live in private modules."""

from typing import Any

from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["EagerDispatchMode", "FakeTensorMode", "is_view", "mutates_arguments", "tree_leaves", "tree_map_only"]


class EagerDispatchMode(TorchDispatchMode):
    """A mode whose `__torch_dispatch__` sees every operation, and whose use does not import torch's compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To hide the mode from the compiler, torch would import the compiler.


def mutates_arguments(operation: Any) -> bool:
    """Return whether an operation that a dispatch mode sees writes to an argument, which only its schema says."""
    return bool(operation._schema.is_mutable)


def is_view(tensor: Tensor) -> bool:
    """Return whether autograd treats the tensor as a view of another. torch has no public test for that."""
    return tensor._base is not None
