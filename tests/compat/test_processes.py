"""What the framework relies on in the standard library's private names."""

import subprocess
import sys

SCRIPT = """
import atexit
from framework.compat.processes import own_exit_handlers

atexit.register(print, "inherited")
with own_exit_handlers():
    atexit.register(print, "own")
    print("work")
print("after")
"""


def test_only_the_blocks_own_exit_handlers_run_and_only_once():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() == ["work", "own", "after"]
