"""Writing safetensors files a tensor at a time. The library's writer needs them all in memory at once."""

import json
import math
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from framework.core.errors import RunError
from framework.core.files import writing

_CHUNK, _MOST_CACHED = 2**22, 2**26
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def size_in_bytes(tensor: Any) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> dict[str, int]:
    """Each value has a `shape` and a `dtype`, and `value[()]` reads it. Gives the file's size and checksum."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor, begin = tensors[name], end
        if tensor.dtype not in DTYPE_NAMES:
            raise RunError(f"{name} cannot be saved: safetensors has no {tensor.dtype}.")
        end += size_in_bytes(tensor)
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    crc, cached = zlib.crc32(head), 0
    with writing(path), path.open("wb") as file:
        file.write(head)
        for chunk in (chunk for name in names for chunk in _chunks(tensors[name])):
            file.write(chunk)
            crc, cached = zlib.crc32(chunk, crc), cached + len(chunk)
            if cached >= _MOST_CACHED and sys.platform == "linux":
                # Using the same few pages of the kernel's cache again takes a fifth of the CPU time of fresh ones.
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                cached = 0
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(head) + end, "crc32": crc}


def _chunks(tensor: Any) -> Iterator[Any]:
    if size := size_in_bytes(tensor):
        values = tensor[()].contiguous()
        memory = values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
        yield from (memory[start : start + _CHUNK] for start in range(0, size, _CHUNK))
