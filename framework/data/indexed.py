"""The steps of an indexed dataset. Its whole state is the epoch and the examples consumed in it."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from framework.core.errors import require
from framework.core.loss import Microbatch
from framework.data.batch_split import BatchSplit, StepBatch, filler
from framework.data.fetch import Fetcher
from framework.data.order import IndexSampler
from framework.data.spec import Data
from framework.data.workers import loading

# The epoch, this rank's microbatches as (indices, filler), the global size, and whether the epoch ends.
Plan = tuple[int, list[tuple[np.ndarray, bool]], int, bool]


class Indexed:
    def __init__(self, dataset: Any, data: Data, seed: int, key: str):
        self.data, self.length = data, len(dataset)
        require(self.length, f"{key} is empty.")
        self.sizes: Callable[[list[int]], Sequence[float]] | None = (
            partial(data.sizes, dataset) if data.sizes else getattr(dataset, "data_sizes", None)
        )
        require(
            self.sizes or not (data.balance or data.group_by_length),
            "data.balance and data.group_by_length need sizes. Give the dataset a data_sizes(indices) "
            "method, or set data.sizes to a function of (dataset, indices).",
        )
        self.order = IndexSampler(dataset, seed, data.shuffle, data.batch_size, data.group_by_length, self.sizes)
        self.fetch = Fetcher(dataset, data.collate, seed)
        self.epoch_steps = epoch_steps(self.length, data, key)

    def steps(
        self, division: BatchSplit, epoch: int = 0, cursor: int = 0, state: Any = None, *, once: bool = False
    ) -> Generator[StepBatch, None, None]:
        plans = self._plans(division, epoch, cursor, once)
        if not self.data.workers:
            yield from (_assemble(plan, self[plan]) for plan in plans)
            return
        ahead, consumed = itertools.tee(plans)
        with loading(DataLoader, self, self.data.workers, sampler=ahead) as (_, loaded):
            yield from map(_assemble, consumed, loaded)

    def __getitem__(self, plan: Plan) -> list[Any]:
        return [self.fetch(plan[0], indices) for indices, _ in plan[1]]

    def _plans(self, division: BatchSplit, epoch: int, cursor: int, once: bool) -> Iterator[Plan]:
        least = division.batch_size if self.data.drop_last else 1
        while True:
            stop = min(cursor + division.batch_size, self.length)
            indices, last = self.order.indices(epoch, cursor, stop), self.length - stop < least
            parts: Sequence[Any] = division.slices(len(indices))
            if self.data.balance and self.sizes:
                parts = division.balanced(self.sizes(indices.tolist()))
            mine = [(indices[filler(division) if part is None else part], part is None) for part in parts]
            yield epoch, mine, len(indices), last
            if last and once:
                return
            epoch, cursor = (epoch + 1, 0) if last else (epoch, stop)


def _assemble(plan: Plan, batches: list[Any]) -> StepBatch:
    _, parts, size, last = plan
    return StepBatch(
        [Microbatch(batch, len(indices), empty) for batch, (indices, empty) in zip(batches, parts)], size, last
    )


def epoch_steps(length: int, data: Data, key: str) -> int:
    steps = length // data.batch_size if data.drop_last else math.ceil(length / data.batch_size)
    require(steps, f"{key} has {length} examples: not one batch of {data.batch_size}. Is drop_last set?")
    return steps
