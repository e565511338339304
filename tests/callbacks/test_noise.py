import pytest
import torch
from torch.utils.data import TensorDataset

from framework import RunError
from framework.callbacks import BatchGrowth
from framework.data import FixedAccumulation, MicroBatchAccumulation
from tests.engine.scripted_callbacks import calling, interrupt_at
from tests.jobs import assert_weights, regression, rows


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
