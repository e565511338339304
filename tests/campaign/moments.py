"""Holding a command at a chosen moment of its work, without a change to the framework.

The model reports training and evaluation, and an audit hook sees every use of a file. Whichever process reaches a
moment takes a token from that moment's pipe. The one that draws the last token says so, and waits.
"""

import os
import re
import select
import sys
import threading
from contextlib import suppress

from framework.distributed.signals import end_with
from tests.processes import Command

MOMENTS = ("startup", "training", "evaluation", "save", "export")
_PLENTY = 2**15  # tokens; fewer than a pipe holds
_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"}
_EXPORTED = re.compile(r"weights|\.(result\.json|summary\.csv|report\.html)\.partial")


class _Process:
    gate = None
    trained = False


class Gate:
    def __init__(self):
        self.tokens = {moment: os.pipe2(os.O_NONBLOCK) for moment in MOMENTS}
        self.arrivals, self.releases = os.pipe(), os.pipe()

    def start(self, *arguments):
        _Process.gate = self
        try:
            return Command(*arguments, module=__name__)
        finally:
            _Process.gate = None

    def hold_at(self, moment, after):
        os.write(self.tokens[moment][1], b"." * after + b"!")

    def holds(self):
        return bool(select.select([self.arrivals[0]], [], [], 0)[0])

    def release(self):
        os.read(self.arrivals[0], 1)
        os.write(self.releases[1], b".")

    def start_counting(self):
        for moment in MOMENTS:
            os.write(self.tokens[moment][1], b"." * _PLENTY)

    def counts(self):
        return {moment: _PLENTY - len(os.read(self.tokens[moment][0], _PLENTY)) for moment in MOMENTS}

    def close(self):
        for pipe in (*self.tokens.values(), self.arrivals, self.releases):
            for end in pipe:
                os.close(end)


def reach(moment):
    gate = _Process.gate
    _Process.trained |= moment != "startup"
    with suppress(BlockingIOError):
        if os.read(gate.tokens[moment][0], 1) == b"!":
            os.write(gate.arrivals[1], b".")
            os.read(gate.releases[0], 1)


def _audit(event, arguments):
    if event == "os.fork" and not _Process.trained:
        reach("startup")
    elif event in _FILE_EVENTS:
        path = str(arguments[0])
        if threading.current_thread().name.startswith("checkpoint"):
            reach("save")
        elif "disk/" in path and _EXPORTED.search(path):
            reach("export")
        elif "disk/" in path and not _Process.trained:
            reach("startup")


def main():
    from framework.run import main

    end_with(os.getppid())  # or a campaign that is stopped could leave it waiting
    sys.addaudithook(_audit)
    return main()
