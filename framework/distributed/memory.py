"""When Python collects garbage, and what glibc does with the memory that tensors free. This module loads no torch.

If ranks collect at different steps, each pause holds up all of them.
"""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from framework.core.errors import require_count

_OPT_IN = "FRAMEWORK_TUNE_ALLOCATOR"
_M_TRIM_THRESHOLD = -1  # from malloc.h
_M_MMAP_THRESHOLD = -3
_LARGE_MODEL = 2**27  # bytes

_frozen_for_good = False


@dataclass
class AutoGC:
    """Leave garbage collection to Python."""

    interval = None  # `after_step` never has anything to do.

    @contextmanager
    def training(self) -> Iterator[None]:
        """Leave the collector as it is."""
        yield

    def after_step(self, step: int) -> None:
        """Do nothing."""


@dataclass
class ManualGC:
    """Turn off Python's garbage collector during training, and collect at the same steps on all ranks.

    Args:
        every: The steps between two collections of young objects.
        full_every: The steps between two collections of all objects.
    """

    every: int = 10
    full_every: int = 1000

    def __post_init__(self) -> None:
        require_count("gc.every", self.every)
        require_count("gc.full_every", self.full_every)

    @property
    def interval(self) -> int | None:
        """`after_step` has something to do only at multiples of this."""
        return math.gcd(self.every, self.full_every)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Turn the collector off until exit, and hide from it the objects that exist already."""
        with ExitStack() as stack:
            # What is added to objects that the caller has frozen could not be taken out again.
            if _frozen_for_good or not gc.get_freeze_count():
                gc.freeze()  # Full collections then skip the million objects that importing torch made.
                if not _frozen_for_good:
                    stack.callback(gc.unfreeze)
            stack.enter_context(collector(enabled=False))
            yield

    def after_step(self, step: int) -> None:
        """Collect, if it is due after this step."""
        if step % self.full_every == 0:
            gc.collect()
        elif step % self.every == 0:
            gc.collect(1)


@contextmanager
def collector(*, enabled: bool) -> Iterator[None]:
    """Turn Python's automatic garbage collection on or off until exit."""
    was_enabled = gc.isenabled()
    (gc.enable if enabled else gc.disable)()
    try:
        yield
    finally:
        (gc.enable if was_enabled else gc.disable)()


def freeze_for_good() -> None:
    """Hide the existing objects from all later collections, so that none copies the pages that children share.

    Only a process that belongs to the framework may call this.
    """
    global _frozen_for_good
    gc.freeze()
    _frozen_for_good = True


def allow_allocator_tuning() -> None:
    """Let runs change glibc's allocator for the life of this process, and of the processes that it starts.

    Tuning cannot be undone, so it is done only in a process that has opted in.
    """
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
