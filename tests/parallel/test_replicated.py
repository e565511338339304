"""When data-parallel ranks send their gradients."""

from itertools import pairwise

import pytest
import torch.distributed as dist

from framework.data import FixedAccumulation
from framework.parallel import DDP
from tests.jobs import Tagger, sequences, tag, tagging
from tests.processes import on_ranks


def count_messages(bucket_mb, microbatches):
    """For each microbatch of the second step: all messages until the next, and those before its last gradient."""
    at_forward = []
    at_last_gradient = []

    def sent():
        return dist.group.WORLD._get_sequence_number_for_group()

    def model():
        tagger = Tagger()
        tagger.embedding.weight.register_hook(lambda _: at_last_gradient.append(sent()))
        return tagger

    def task(model, batch):
        at_forward.append(sent())
        return tag(model, batch)

    settings = {"accumulation": FixedAccumulation(microbatches), "parallel": DDP(bucket_mb=bucket_mb)}
    settings |= {"model": model, "task": task, "log_every": None, "evaluate_every": None}
    tagging(sequences(16), 16, 4, f"run-{microbatches}", **settings).run()
    second_step = slice(microbatches, 2 * microbatches)
    total = [after - before for before, after in pairwise(at_forward)]
    early = [after - before for before, after in zip(at_forward, at_last_gradient)]
    return total[second_step], early[second_step]


@pytest.mark.parametrize("bucket_mb", [25, 1e-4], ids=["flat", "buckets"])
def test_gradients_are_reduced_once_in_an_update(bucket_mb):
    for plain, accumulated in on_ranks(2, lambda: (count_messages(bucket_mb, 1), count_messages(bucket_mb, 4))):
        (total,), (early,) = plain
        assert accumulated == ([0, 0, 0, total], [0, 0, 0, early])
        if bucket_mb < 1:  # Some buckets leave while the backward pass still runs, and the weight follows the last.
            assert 0 < early <= total - 2
        else:
            assert (total, early) == (1, 0)
