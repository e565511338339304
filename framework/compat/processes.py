"""Private names of the standard library that a child process needs.

multiprocessing ends a forked child without running its `atexit` handlers, and `atexit` has no public way to list,
clear or run them.
"""

import atexit

forget_exit_handlers = atexit._clear
run_exit_handlers = atexit._run_exitfuncs  # They then do not run again at exit.
