"""Telling glibc what to do with the memory that CPU tensors free.

The choice cannot be undone, so it is made only in a process that has opted in. This module loads no torch.
"""

import ctypes
import os
import platform

_OPT_IN = "FRAMEWORK_TUNE_ALLOCATOR"
_M_TRIM_THRESHOLD = -1  # from malloc.h
_M_MMAP_THRESHOLD = -3
_LARGE_MODEL = 2**27  # bytes


def allow_allocator_tuning() -> None:
    """Let runs change glibc's allocator for the life of this process, and of the processes that it starts."""
    os.environ.setdefault(_OPT_IN, "1")


def tune_allocator(sharded_bytes: int) -> None:
    """Tune the allocator for a run on the CPU, in which FSDP shards weights of this size. It needs the opt-in.

    By default, activations go back to the system after each step, and the next step faults them in again. Keeping
    them is faster. But what FSDP frees would be kept too, in holes between the shards, until a rank is as large as
    the whole model. So for a large sharded model, everything goes back at once.
    """
    if os.environ.get(_OPT_IN) != "1" or platform.libc_ver()[0] != "glibc":
        return
    return_at_once = sharded_bytes > _LARGE_MODEL
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**17 if return_at_once else 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**17 if return_at_once else 2**30)
