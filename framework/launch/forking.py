"""A warm parent, from which ranks and jobs fork in a tenth of the time that starting Python takes."""

import atexit
import gc
import multiprocessing
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from framework.distributed.garbage import freeze_for_good
from framework.distributed.signals import end_with, interruption


class _Parent:
    cold_threads = False  # torch has been held to one thread since it was imported


@contextmanager
def without_collection() -> Iterator[None]:
    """Importing torch makes a million lasting objects, and searching them for garbage takes a fifth of its time."""
    gc.disable()
    try:
        yield
    finally:
        freeze_for_good()
        gc.enable()


def stay_forkable() -> None:
    """Call this before any of the user's code is imported. A child of a process that used OpenMP would hang."""
    import torch

    torch.set_num_threads(1)
    _Parent.cold_threads = True


def context() -> Any:
    import torch

    quiet = _Parent.cold_threads and torch.get_num_threads() == 1 and threading.active_count() == 1
    safe = sys.platform == "linux" and quiet and not torch.cuda.is_initialized()
    return multiprocessing.get_context("fork" if safe else "spawn")


@contextmanager
def as_child(parent: int) -> Iterator[None]:
    """The life of a rank or a job. multiprocessing would end it without the clean-up of a normal exit."""
    end_with(parent)
    interruption.listen_until_exit()
    atexit._clear()
    try:
        yield
    finally:
        gc.collect()  # closes the files that the user's code left open
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
