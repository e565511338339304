"""Private names of the standard library that a forked process needs."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def own_exit_handlers() -> Iterator[None]:
    """Forget the `atexit` handlers that a child inherited, and run those that it registers when the block ends.

    multiprocessing ends a forked child without running any handler, and `atexit` has no public way to list, clear
    or run them.
    """
    atexit._clear()
    try:
        yield
    finally:
        atexit._run_exitfuncs()
