"""A global batch is split among ranks and microbatches."""

import random

import numpy as np
import pytest

from framework.data import FixedAccumulation, MicroBatchAccumulation
from framework.data.batch_split import split_batch
from tests.data.batches import indices, steps
from tests.jobs import Tagger, assert_weights, plain_loop, sequences, tagging
from tests.processes import on_ranks


@pytest.mark.parametrize("seed", range(60))
def test_any_split_gives_each_example_to_one_rank(seed):
    draw = random.Random(seed)
    length, batch_size, ranks = draw.randint(1, 60), draw.randint(1, 30), draw.randint(1, 5)
    accumulation = draw.choice([FixedAccumulation, MicroBatchAccumulation])(draw.randint(1, 6))
    options = {
        "batch_size": batch_size,
        "balance": seed % 2 == 1,
        "sizes": lambda _, chosen: [i**2 % 17 for i in chosen],
    }
    count, least = -(-length // batch_size), draw.choice([0, 0, 3])
    splits = [split_batch(batch_size, accumulation, rank, ranks, least) for rank in range(ranks)]
    shares = [steps(range(length), count, split=split, **options) for split in splits]
    for whole, parts in zip(indices(range(length), count, batch_size=batch_size), zip(*shares)):
        microbatches = [part.tolist() for share in parts for part in share]
        assert sorted(index for part in microbatches for index in part) == sorted(whole)
        assert max(map(len, microbatches)) <= getattr(accumulation, "size", batch_size)
        assert len({len(split.slices(len(whole))) for split in splits}) == 1


def test_a_short_batch_is_not_cut_into_single_examples():
    for rank in range(3):
        parts = steps(range(29), 2, 24, split=split_batch(24, FixedAccumulation(4), rank, 3))[1]
        assert all(len(part) >= 2 for part in parts)


class Sized(list):
    def data_sizes(self, chosen):
        return [len(self[index]["tokens"]) for index in chosen]


def test_balancing_evens_out_the_work_and_keeps_the_update():
    sizes = np.random.default_rng(0).lognormal(4, 1, 6400).clip(max=1000)
    loads = {}
    for balance in (False, True):
        options = {"batch_size": 64, "balance": balance, "sizes": lambda _, chosen: sizes[chosen]}
        shares = [
            indices(range(6400), 100, split=split_batch(64, FixedAccumulation(2), rank, 4), **options)
            for rank in range(4)
        ]
        totals = np.array([[sizes[step].sum() for step in share] for share in shares])
        loads[balance] = (totals.max(0) - totals.mean(0)).sum()
    assert loads[True] < 0.2 * loads[False]
    examples = Sized(sequences(41))
    on_ranks(3, tagging(examples, 13, 8, data={"balance": True}, accumulation=FixedAccumulation(2)).run)
    assert_weights("run", plain_loop(Tagger, examples, 13, 8)[0], 1e-10)


def test_a_batch_of_any_size_is_divided_evenly_and_a_pipeline_is_kept_full():
    draw = random.Random(0)
    for _ in range(2000):
        batch_size, ranks, least = draw.randint(1, 200), draw.randint(1, 9), draw.choice([0, 0, 2, 4])
        accumulation = draw.choice([FixedAccumulation, MicroBatchAccumulation])(draw.randint(1, 9))
        size = draw.choice([batch_size, draw.randint(1, batch_size)])
        splits = [split_batch(batch_size, accumulation, rank, ranks, least) for rank in range(ranks)]
        shares = [split.slices(size) for split in splits]
        parts = [range(size)[part] for share in shares for part in share if part]
        assert sorted(index for part in parts for index in part) == list(range(size))
        assert 0 < min(map(len, parts)) >= max(map(len, parts)) - 1
        assert max(map(len, parts)) <= getattr(accumulation, "size", size)
        assert len({len(share) for share in shares}) == 1 and len(shares[0]) >= least
        held = [sum(len(range(size)[part]) for part in share if part) for share in shares]
        assert size < batch_size or max(held) - min(held) <= 1
