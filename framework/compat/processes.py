"""Private names of the standard library that a child process needs.

multiprocessing ends a forked child without running its `atexit` handlers, and `atexit` has no public way to list,
clear or run them.
"""

import atexit


def forget_exit_handlers() -> None:
    """Drop all `atexit` handlers, such as those that a forked child has inherited from its parent."""
    atexit._clear()


def run_exit_handlers() -> None:
    """Run the `atexit` handlers at once, and not again at exit."""
    atexit._run_exitfuncs()
