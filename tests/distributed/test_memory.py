"""Garbage is collected at fixed steps, and the collector and the allocator are left as they were found."""

import ctypes
import gc
import os
import platform
from pathlib import Path

import pytest
import torch

from framework import AutoGC, ManualGC, Supervised
from tests.jobs import classifying, points
from tests.processes import cli, on_ranks

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def test_calls_at_multiples_of_the_interval_miss_no_collection(monkeypatch):
    collections = {}
    monkeypatch.setattr(gc, "collect", lambda generation=2: collections.update({step: generation}))
    manual = ManualGC(every=4, full_every=10)
    for step in range(manual.interval, 21, manual.interval):
        manual.after_step(step)
    assert collections == {4: 1, 8: 1, 10: 2, 12: 1, 16: 1, 20: 2}
    assert AutoGC().interval is None


@pytest.mark.parametrize("caller_has_frozen", [False, True])
def test_training_leaves_the_collector_as_it_was(caller_has_frozen):
    def main():
        if not caller_has_frozen:
            gc.unfreeze()
        young = [[] for _ in range(10_000)]
        frozen = gc.get_freeze_count()
        with ManualGC().training():
            assert not gc.isenabled() and gc.get_freeze_count() > 0
        assert gc.isenabled()
        assert frozen - len(young) < gc.get_freeze_count() <= frozen  # A few frozen objects may have been freed.

    on_ranks(1, main)


def test_garbage_is_collected_at_the_same_steps_on_all_ranks():
    class Probe:
        def __len__(self):
            return 30

        def __getitem__(self, index):
            assert gc.isenabled()
            return points(1)[0]

    def train():
        passes, calls, supervised = [], [], Supervised(torch.nn.CrossEntropyLoss())

        def task(model, batch):
            calls.append(gc.isenabled())
            for _ in range(2000 * torch.distributed.get_rank()):
                cycle = []
                cycle.append(cycle)
            return supervised(model, batch)

        gc.callbacks.append(
            lambda phase, info: (
                phase == "stop" and calls and not gc.isenabled() and passes.append((len(calls), info["generation"]))
            )
        )
        data = {"train": Probe(), "val": None, "workers": 1}
        classifying(task=task, data=data, gc=ManualGC(every=4, full_every=10), duration=20).run()
        return passes, any(calls), gc.isenabled()

    expected = [(4, 1), (8, 1), (10, 2), (12, 1), (16, 1), (20, 2)]
    assert on_ranks(2, train) == [(expected, False, True)] * 2


@pytest.mark.parametrize(("option", "during"), [(ManualGC(), False), (AutoGC(), True)])
def test_the_collector_is_restored_after_an_error(option, during):
    def task(model, batch):
        raise ValueError(gc.isenabled())

    with pytest.raises(ValueError, match=str(during)):
        classifying(task=task, gc=option).run()
    assert gc.isenabled()


@pytest.fixture
def tuned_processes(monkeypatch):
    """Give a function that lists the processes, this one or its forks, that have called `mallopt`."""

    class Recording(ctypes.CDLL):
        def mallopt(self, parameter, value):
            Path(f"{os.getpid()}.tuned").touch()

    monkeypatch.delenv("FRAMEWORK_TUNE_ALLOCATOR", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", Recording)
    return lambda: list(Path().glob("*.tuned"))


@needs_glibc
def test_a_call_from_python_leaves_the_allocator_alone_unless_it_is_asked(tuned_processes, monkeypatch):
    classifying(duration=1).run()
    assert not tuned_processes()
    monkeypatch.setenv("FRAMEWORK_TUNE_ALLOCATOR", "1")
    classifying("asked", duration=1).run()
    assert len(tuned_processes()) == 1


@needs_glibc
def test_the_command_line_tunes_the_allocator_of_each_rank(tuned_processes):
    cli("ranks=2", "duration=1", "device=cpu", "data.val=null", "data.test=null", "tracker=none", "hydra.run.dir=run")
    assert len(tuned_processes()) == 2
