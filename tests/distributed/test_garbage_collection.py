"""When garbage is collected during training."""

import gc

import pytest
import torch

from framework import AutoGC, ManualGC, Supervised
from tests.jobs import classifying, points
from tests.processes import on_ranks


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
