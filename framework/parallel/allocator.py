"""What glibc does with the memory that CPU tensors free. The choice holds for the rest of the process."""

import ctypes
import platform

from torch import nn

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGE_MODEL = 2**27  # bytes


def tune_allocator(model: nn.Module, *, sharded: bool) -> None:
    """By default the activations go back to the system after each step, and the next one faults them in again.

    Keeping them is faster. But what FSDP frees would be kept too, in holes between the shards, until a rank
    is as large as the whole model. So for a large sharded model, everything goes back at once.
    """
    tight = sharded and sum(parameter.nbytes for parameter in model.parameters()) > _LARGE_MODEL
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**17 if tight else 2**25)
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**17 if tight else 2**30)
