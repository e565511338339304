"""Building a model that does not fit one rank, with the weights that it would have on one.

On the meta device an initialiser draws no random numbers, and torch's own skip their work there. So the
constructor runs for real, but each large tensor lives in a mapped temporary file, and gives up its pages
as soon as another is touched. It stays an ordinary tensor, whatever the constructor does with it. The
parameters then move to the meta device, are divided there, and each rank copies its parts from the files.
"""

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework.core.errors import RunError, require
from framework.core.tensors import fill

_LARGE = 2**20  # bytes; smaller tensors stay in memory
_PREFIX = "framework-weights-"
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty"}


class _InFiles(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.resident: set[torch.UntypedStorage] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if _is_large(leaf)}
        result = func(*args, **(kwargs or {}))
        # Only a new tensor can move: nothing else refers to its memory yet.
        if _is_large(result) and result.untyped_storage() not in given and not func._schema.is_mutable:
            storage = _mapped_file(result.untyped_storage().nbytes())
            if func.overloadpacket.__name__ not in _UNFILLED:
                storage.copy_(result.untyped_storage())
            result = result.new_empty(0).set_(storage, result.storage_offset(), result.shape, result.stride())
            given.add(storage)
        if given:
            for storage in self.resident - given:
                _release(storage)
            self.resident = given
        return result


def _is_large(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.is_quantized or value.is_nested) and value.untyped_storage().nbytes() >= _LARGE


def _mapped_file(size: int) -> Any:
    try:
        with tempfile.NamedTemporaryFile(prefix=_PREFIX) as file:  # the mapping outlives the name
            os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would end the process with SIGBUS
            return torch.UntypedStorage.from_file(file.name, shared=True, nbytes=size)
    except OSError as error:
        raise RunError(
            f"While the model is built, each rank keeps its weights in {tempfile.gettempdir()}, which failed: "
            f"{error.strerror}. Set TMPDIR to a disk with room for them."
        ) from error


def _release(storage: torch.UntypedStorage) -> None:
    """Give up the pages of one of the mapped files. They come back when they are next read."""
    if os.path.basename(storage.filename or "").startswith(_PREFIX):
        address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


class Deferred:
    """A model whose parameters are on the meta device, and the means to give them their values."""

    def __init__(self, build: Callable[[], nn.Module]):
        if sys.platform == "linux":
            with _InFiles():
                self.model = build()
        else:
            self.model = build()
        self._values: dict[str, Tensor] = dict(self.model.named_parameters(remove_duplicate=False))
        twins: dict[Tensor, Tensor] = {}
        for name, value in self._values.items():
            require(
                not nn.parameter.is_lazy(value), f"{name} is lazy. Run one batch through the model where you build it."
            )
            require(not value.is_meta, f"{name} is on the meta device. Build the model as you would for one process.")
            require(
                not (value._backward_hooks or value._post_accumulate_grad_hooks),
                f"{name} has a gradient hook, which dividing the model would lose. Use parallel=ddp, or a callback.",
            )
            twin = nn.Parameter(torch.empty_like(value, device="meta"), value.requires_grad)
            _assign(self.model, name, twins.setdefault(value, twin))

    def materialise(self, device: torch.device, held: set[str]) -> None:
        """Give memory and values to this rank's part of the named parameters and buffers."""
        for name, parameter in self.model.named_parameters():
            value = self._values.pop(name)
            if name in held:
                real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, real)
                fill(parameter, value)
                _release(value.untyped_storage())
        self._values.clear()
        moved: dict[Tensor, Tensor] = {}
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            _assign(self.model, name, moved.setdefault(buffer, buffer.to(device if name in held else "meta")))


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, tensor)


def tensor_names(module: nn.Module, prefix: str = "") -> set[str]:
    parameters = module.named_parameters(prefix, remove_duplicate=False)
    return {name for name, _ in chain(parameters, module.named_buffers(prefix, remove_duplicate=False))}
