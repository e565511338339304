"""Tensors on disk, of which any region can be read without reading the rest."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.core.errors import DamagedFileError
from framework.core.tensor_files import DTYPE_NAMES

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_MAPPED_BYTES = 2**25


class SafetensorsFiles:
    """Open safetensors files. They are closed now and then, because pages that were read count as memory."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._read = 0

    def file(self, path: Path) -> Any:
        if path not in self._open:
            try:
                self._open[path] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise DamagedFileError(f"{path} is not a readable safetensors file: {error}") from error
        return self._open[path]

    def describe(self, path: Path) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        file = self.file(path)
        entries = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        for key, each in entries.items():
            if each.get_dtype() not in _DTYPES:
                raise DamagedFileError(f"{key} in {path} has the dtype {each.get_dtype()}, which cannot be loaded.")
        return {key: (tuple(each.get_shape()), _DTYPES[each.get_dtype()]) for key, each in entries.items()}

    def read(self, path: Path, key: str) -> Tensor:
        """A view of the mapped file."""
        if self._read > _MAPPED_BYTES:
            self._open, self._read = {}, 0
        tensor = self.file(path).get_tensor(key)
        self._read += tensor.nbytes
        return tensor


@dataclass
class StoredTensor:
    """One tensor, in the pieces that the ranks wrote."""

    shelf: SafetensorsFiles
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[tuple[Path, tuple[int, ...], tuple[int, ...]]] = field(default_factory=list)  # file, offsets, sizes

    def __getitem__(self, region: tuple[slice, ...]) -> Tensor:
        """The result may be a view of the file. `()` reads everything."""
        region = region or tuple(slice(0, size) for size in self.shape)
        if len(self.pieces) == 1 and self.pieces[0][2] == self.shape:
            return self.shelf.read(self.pieces[0][0], self.key)[region]
        if sum(math.prod(sizes) for _, _, sizes in self.pieces) != math.prod(self.shape):
            raise DamagedFileError(f"The stored pieces of {self.key} do not make up the whole tensor.")
        result = torch.empty([part.stop - part.start for part in region], dtype=self.dtype)
        for path, offsets, sizes in self.pieces:
            overlap = [
                (max(part.start, at), min(part.stop, at + size)) for part, at, size in zip(region, offsets, sizes)
            ]
            if all(low < high for low, high in overlap):
                here = tuple(slice(low - part.start, high - part.start) for (low, high), part in zip(overlap, region))
                there = tuple(slice(low - at, high - at) for (low, high), at in zip(overlap, offsets))
                result[here] = self.shelf.read(path, self.key)[there]
        return result
