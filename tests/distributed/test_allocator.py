"""glibc's allocator is changed only in a process that has opted in."""

import ctypes
import os
import platform
from pathlib import Path

import pytest

from tests.jobs import classifying
from tests.processes import cli

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


@pytest.fixture
def tuned_processes(monkeypatch):
    """Give a function that lists the processes, this one or its forks, that have called `mallopt`."""

    class Recording(ctypes.CDLL):
        def mallopt(self, parameter, value):
            Path(f"{os.getpid()}.tuned").touch()

    monkeypatch.delenv("FRAMEWORK_TUNE_ALLOCATOR", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", Recording)
    return lambda: list(Path().glob("*.tuned"))


def test_a_call_from_python_leaves_the_allocator_alone_unless_it_is_asked(tuned_processes, monkeypatch):
    classifying(duration=1).run()
    assert not tuned_processes()
    monkeypatch.setenv("FRAMEWORK_TUNE_ALLOCATOR", "1")
    classifying("asked", duration=1).run()
    assert len(tuned_processes()) == 1


def test_the_command_line_tunes_the_allocator_of_each_rank(tuned_processes):
    cli("ranks=2", "duration=1", "device=cpu", "data.val=null", "data.test=null", "tracker=none", "hydra.run.dir=run")
    assert len(tuned_processes()) == 2
