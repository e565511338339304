"""Streams and loader workers that fail in the middle of a run."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset

from framework import RunError
from tests.jobs import assert_weights, classifying, points, rows, saved_steps
from tests.processes import on_ranks
from tests.toy import heal


class Unreliable(IterableDataset):
    """On the last rank, its connection drops just before it would have ended."""

    def __init__(self, divides_itself):
        self.divides_itself = divides_itself

    def __iter__(self):
        yield from zip(*points(24).tensors)
        if (not dist.is_initialized() or dist.get_rank() == 1) and not Path("healed").exists():
            raise ConnectionError


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("divides_itself", [False, True])
def test_a_stream_that_fails_at_the_end_of_an_epoch_goes_on_exactly(divides_itself, ranks):
    def train(directory):
        classifying(directory, data={"train": Unreliable(divides_itself)}, log_every=1).run()

    with pytest.raises(ConnectionError):
        on_ranks(ranks, lambda: train("run"))
    heal()
    on_ranks(ranks, lambda: (train("run"), train("straight")))
    assert_weights("run", "straight")
    assert rows("run") == rows("straight")


def test_a_dead_worker_fails_the_run_between_steps_and_is_named():
    class Kill:
        def on_update_starting(self, event):
            if event.step == 2:
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
                time.sleep(0.3)  # in which torch would raise

    with pytest.raises(RunError, match="A data loader worker was killed by SIGKILL"):
        on_ranks(1, classifying(data={"workers": 1, "val": None}, callbacks=[Kill()]).run)
    assert saved_steps() == [2]
