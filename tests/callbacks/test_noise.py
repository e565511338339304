from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from framework import RunError, Supervised
from framework.callbacks import BatchGrowth
from framework.data import FixedAccumulation, MicroBatchAccumulation
from tests.engine.scripted_callbacks import calling, interrupt_at
from tests.jobs import assert_weights, classifying, rows


def regression(directory, *callbacks, **settings):
    """Noisy least squares, whose loss settles at 1. Unclipped SGD gives one bad batch full effect."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, 16, generator=generator)
    targets = inputs.sum(1, keepdim=True) / 4 + torch.randn(4096, 1, generator=generator)
    data = {
        "train": TensorDataset(inputs, targets),
        "val": TensorDataset(inputs[:512], targets[:512]),
        "batch_size": 64,
    }
    options = {"optimizer": partial(torch.optim.SGD, lr=0.05), "clipping": None, "duration": 60, "evaluate_every": None}
    options |= {"model": partial(nn.Linear, 16, 1), "task": Supervised(nn.MSELoss()), "callbacks": callbacks}
    return classifying(directory, data=data | settings.pop("data", {}), **options | settings)


def growing(directory, *more, **settings):
    growth = BatchGrowth(largest=40, every=1, measurements=10)
    return regression(directory, growth, *more, **{"data": {"batch_size": 8}, "duration": 70} | settings)


def test_the_batch_doubles_as_the_noise_takes_over_and_resumes_exactly():
    shapes = set()
    growing("whole", calling("on_batch_ready", lambda event: shapes.add(len(event.batch[0])))).run()
    sizes = [row["batch_growth/batch_size"] for row in rows("whole", "batch_growth/batch_size")]
    assert sizes == sorted(sizes)
    assert (set(sizes), shapes) == ({8, 16, 32}, {4})
    growing("parts", interrupt_at(15)).run()
    growing("parts").run()
    assert_weights("parts", "whole")


def test_the_batch_stays_while_all_examples_agree():
    alike = TensorDataset(torch.ones(64, 16), torch.ones(64, 1))
    growing("run", data={"train": alike, "batch_size": 8}, duration=20, accumulation=FixedAccumulation(4)).run()
    assert {row["batch_growth/batch_size"] for row in rows("run", "batch_growth/batch_size")} == {8}


def test_growth_needs_microbatches_to_compare():
    with pytest.raises(RunError, match="needs two"):
        growing("run", accumulation=MicroBatchAccumulation(8)).run()
