"""What the framework relies on in the standard library's private names."""

import subprocess
import sys

SCRIPT = """
import atexit
from framework.compat.processes import forget_exit_handlers, run_exit_handlers

atexit.register(print, "inherited")
forget_exit_handlers()
atexit.register(print, "own")
print("work")
run_exit_handlers()
print("after")
"""


def test_forgotten_exit_handlers_never_run_and_the_others_run_once():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() == ["work", "own", "after"]
