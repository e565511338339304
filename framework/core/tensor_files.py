"""Writing and reading safetensors files a tensor at a time, so that a whole model never has to be in memory."""

import json
import math
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.core.errors import DamagedFileError, RunError
from framework.core.files import writing
from framework.core.tensors import Region, TensorLike

_CHUNK_BYTES = 2**22
_MOST_CACHED_BYTES = 2**26  # written, and still in the kernel's cache
_MOST_MAPPED_BYTES = 2**25  # read, and still mapped
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def size_in_bytes(tensor: TensorLike) -> int:
    """Return the size of a tensor's values, without reading them."""
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def write_tensors(path: Path, tensors: Mapping[str, TensorLike]) -> dict[str, int]:
    """Write a safetensors file through to the disk, and return its size as `bytes` and its checksum as `crc32`.

    The library's own writer needs all the tensors in memory at once.
    """
    widest_first = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))  # keeps each aligned
    header = _header(widest_first)
    crc = zlib.crc32(header)
    cached = 0
    with writing(path), path.open("wb") as file:
        file.write(header)
        for tensor in widest_first.values():
            for chunk in _chunks(tensor):
                file.write(chunk.data)
                crc = zlib.crc32(chunk.data, crc)
                cached += len(chunk)
                if cached >= _MOST_CACHED_BYTES and sys.platform == "linux":
                    # Reusing a few pages of the kernel's cache takes a fifth of the CPU time of filling fresh ones.
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    cached = 0
        file.flush()
        os.fsync(file.fileno())
        return {"bytes": file.tell(), "crc32": crc}


def _header(tensors: Mapping[str, TensorLike]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_NAMES:
            raise RunError(f"{name} cannot be saved: safetensors has no {tensor.dtype}.")
        end = start + size_in_bytes(tensor)
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _chunks(tensor: TensorLike) -> Iterator[np.ndarray]:
    if size := size_in_bytes(tensor):
        values = tensor[()].contiguous()
        # A contiguous tensor of one element may have any stride, and `view` as bytes needs a stride of 1.
        memory = values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
        for start in range(0, size, _CHUNK_BYTES):
            yield memory[start : start + _CHUNK_BYTES]


class SafetensorsFiles:
    """Keeps safetensors files open, and closes them now and then, because pages that were read count as memory."""

    def __init__(self) -> None:
        self._handles: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def tensors(self, path: Path) -> dict[str, "StoredTensor"]:
        """Return the tensors in a file, without reading their values."""
        handle = self._open(path)
        tensors = {}
        for key in handle.keys():  # noqa: SIM118 (the handle is not a mapping)
            entry = handle.get_slice(key)
            if entry.get_dtype() not in _DTYPES:
                raise DamagedFileError(f"{key} in {path} has the dtype {entry.get_dtype()}, which cannot be loaded.")
            shape = tuple(entry.get_shape())
            only_piece = Piece(path, (0,) * len(shape), shape)
            tensors[key] = StoredTensor(self, key, shape, _DTYPES[entry.get_dtype()], [only_piece])
        return tensors

    def read(self, path: Path, key: str) -> Tensor:
        """Return one tensor of a file, as a view of the mapped file."""
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._handles = {}
            self._mapped_bytes = 0
        tensor = self._open(path).get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _open(self, path: Path) -> Any:
        if path not in self._handles:
            try:
                self._handles[path] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise DamagedFileError(f"{path} is not a readable safetensors file: {error}") from error
        return self._handles[path]


class Piece(NamedTuple):
    """The part of a tensor that one file holds: where it begins in the whole tensor, and its own shape."""

    path: Path
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass
class StoredTensor:
    """A tensor on disk. `tensor[()]` reads all of it, and a tuple of slices reads only that region.

    It lies under `key` in one file, or in several if it was sharded. The `pieces` must make up the whole tensor.
    """

    files: SafetensorsFiles
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[Piece]

    def __getitem__(self, region: Region) -> Tensor:
        """Read a region. The result may be a view of the file, so copy it before you change it."""
        region = region or tuple(slice(0, size) for size in self.shape)
        if len(self.pieces) == 1 and self.pieces[0].shape == self.shape:
            return self.files.read(self.pieces[0].path, self.key)[region]
        result = torch.empty([span.stop - span.start for span in region], dtype=self.dtype)
        for piece in self.pieces:
            overlap = tuple(
                slice(max(span.start, offset), min(span.stop, offset + size))
                for span, offset, size in zip(region, piece.offsets, piece.shape)
            )
            if all(span.start < span.stop for span in overlap):
                values = self.files.read(piece.path, self.key)[_relative(overlap, piece.offsets)]
                result[_relative(overlap, tuple(span.start for span in region))] = values
        return result


def _relative(region: Region, origin: tuple[int, ...]) -> Region:
    return tuple(slice(span.start - offset, span.stop - offset) for span, offset in zip(region, origin))
