"""Garbage is collected at fixed steps, and the collector is left as it was found."""

import gc

import pytest

from framework.distributed.garbage import AutoGC, ManualGC
from tests.processes import on_ranks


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
