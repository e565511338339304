"""The steps of an indexed dataset, taken without a run."""

import torch

from framework import Data
from framework.data import FixedAccumulation
from framework.data.batch_split import split_batch
from framework.data.indexed import IndexedSource


def steps(dataset, count, batch_size=4, seed=0, split=None, start=(0, 0), **options):
    """Each step as its real microbatches."""
    source = IndexedSource(dataset, Data(dataset, batch_size=batch_size, **options), seed, "data.train")
    stream = source.steps(split or split_batch(batch_size, FixedAccumulation(), 0, 1), *start)
    found = [[part.batch for part in next(stream).microbatches if not part.filler] for _ in range(count)]
    stream.close()
    return found


def indices(dataset, count, **options):
    """Each step as a list of its examples, for a dataset of numbers."""
    return [torch.cat(parts).tolist() if parts else [] for parts in steps(dataset, count, **options)]
