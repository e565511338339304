"""Building a model that does not fit one rank's memory, with the weights that it would have in one process.

On the meta device an initialiser draws no random numbers, and torch's own skip their work there. So the constructor
runs for real, but each large tensor lives in a mapped temporary file, and gives up its pages as soon as another is
touched. It stays an ordinary tensor, whatever the constructor does with it. The parameters then move to the meta
device, are divided there, and each rank copies its parts from the files.
"""

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from framework.compat.pytorch import EagerDispatchMode, has_gradient_hooks, mutates_arguments, tree_leaves
from framework.core.errors import RunError, require
from framework.core.tensors import copy_local_

_LARGE = 2**20  # bytes; smaller tensors stay in memory
_FILE_PREFIX = "framework-weights-"
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty"}  # operations whose result need not be copied


class DeferredModel:
    """Builds `model` with its parameters on the meta device, and keeps their values aside until `materialise`."""

    def __init__(self, build: Callable[[], nn.Module]):
        with _TensorsInFiles() if sys.platform == "linux" else nullcontext():
            self.model = build()
        self._values: dict[str, Tensor] = dict(self.model.named_parameters(remove_duplicate=False))
        on_meta: dict[Tensor, Tensor] = {}  # This keeps tied parameters tied.
        for name, value in self._values.items():
            require(
                not nn.parameter.is_lazy(value), f"{name} is lazy. Run one batch through the model where you build it."
            )
            require(not value.is_meta, f"{name} is on the meta device. Build the model as you would for one process.")
            require(
                not has_gradient_hooks(value),
                f"{name} has a gradient hook, which dividing the model would lose. Use parallel=ddp, or a callback.",
            )
            empty = nn.Parameter(torch.empty_like(value, device="meta"), value.requires_grad)
            _assign(self.model, name, on_meta.setdefault(value, empty))

    def materialise(self, device: torch.device, held: set[str]) -> None:
        """Give memory and values to this rank's part of the `held` parameters and buffers. Others end up on meta."""
        for name, parameter in self.model.named_parameters():
            value = self._values.pop(name)
            if name in held:
                real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, real)
                copy_local_(parameter, value)
                _release_pages(value.untyped_storage())
        self._values.clear()
        moved: dict[Tensor, Tensor] = {}
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            _assign(self.model, name, moved.setdefault(buffer, buffer.to(device if name in held else "meta")))


def tensor_names(module: nn.Module, prefix: str = "") -> set[str]:
    """Return every name of a module's parameters and buffers, also the further names of tied ones."""
    parameters = module.named_parameters(prefix, remove_duplicate=False)
    buffers = module.named_buffers(prefix, remove_duplicate=False)
    return {name for name, _ in chain(parameters, buffers)}


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


class _TensorsInFiles(EagerDispatchMode):
    """Moves each new large tensor into a mapped file, and keeps in memory only those of the latest operation."""

    def __init__(self) -> None:
        super().__init__()
        self._resident: set[UntypedStorage] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        touched = {leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if _is_large(leaf)}
        result = func(*args, **(kwargs or {}))
        # Only a new tensor can move, because nothing else refers to its memory yet.
        if _is_large(result) and result.untyped_storage() not in touched and not mutates_arguments(func):
            storage = _mapped_file(result.untyped_storage().nbytes())
            if func.overloadpacket.__name__ not in _UNINITIALISED:
                storage.copy_(result.untyped_storage())
            result = result.new_empty(0).set_(storage, result.storage_offset(), result.shape, result.stride())
            touched.add(storage)
        if touched:
            for storage in self._resident - touched:
                _release_pages(storage)
            self._resident = touched
        return result


def _is_large(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.is_quantized or value.is_nested) and value.untyped_storage().nbytes() >= _LARGE


def _mapped_file(size: int) -> UntypedStorage:
    try:
        with tempfile.NamedTemporaryFile(prefix=_FILE_PREFIX) as file:  # The mapping outlives the file's name.
            os.posix_fallocate(file.fileno(), 0, size)  # Otherwise a full disk would end the process with SIGBUS.
            return UntypedStorage.from_file(file.name, shared=True, nbytes=size)  # type: ignore[return-value]
    except OSError as error:
        raise RunError(
            f"While the model is built, each rank keeps its weights in {tempfile.gettempdir()}, which failed: "
            f"{error.strerror}. Set TMPDIR to a disk with room for them."
        ) from error


def _release_pages(storage: UntypedStorage) -> None:
    """If the storage is one of the mapped files, take its pages out of memory. They come back when they are read."""
    if os.path.basename(storage.filename or "").startswith(_FILE_PREFIX):
        address = ctypes.c_void_p(storage.data_ptr())
        ctypes.CDLL(None).madvise(address, ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)
