"""The batches of training and of evaluation, whatever kind the dataset is."""

import math
import pickle
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from framework.core.errors import ConfigError
from framework.core.timeline import Progress
from framework.data.accumulation import Accumulation
from framework.data.batch_split import BatchSplit, StepBatch
from framework.data.indexed import IndexedSource
from framework.data.spec import Data, is_stream
from framework.data.streams import StreamSource
from framework.distributed.world import World


def open_source(
    dataset: Any, data: Data, seed: int, key: str, world: World, in_order: bool = False
) -> IndexedSource | StreamSource:
    if is_stream(dataset, key):
        return StreamSource(dataset, data, seed, key, world, in_order)
    return IndexedSource(dataset, data, seed, key)


def split_batch(batch_size: int, accumulation: Accumulation, rank: int, ranks: int, least: int = 0) -> BatchSplit:
    """`least` is the number of microbatches that a pipeline needs in every step."""
    share = math.ceil(batch_size / ranks)
    count = max(min(accumulation.microbatches(share), share), least)
    return BatchSplit(batch_size, count, rank, ranks, getattr(accumulation, "size", None), constant=least > 0)


def eval_batches(
    dataset: Any, data: Data, training: BatchSplit, seed: int, key: str, world: World, in_order: bool = False
) -> Generator[StepBatch, None, None]:
    """Every example once, in index order, one microbatch to a rank at a time."""
    size = data.eval_batch_size or training.micro_size
    division = BatchSplit(size * training.ranks, 1, training.rank, training.ranks, size)
    plain = replace(
        data, batch_size=division.batch_size, shuffle=False, drop_last=False, balance=False, group_by_length=0
    )
    return open_source(dataset, plain, seed, key, world, in_order).steps(division, once=True)


class TrainLoader:
    """Hands out training steps from wherever `progress` stands."""

    def __init__(self, data: Data, division: BatchSplit, seed: int, progress: Progress, world: World):
        self.data, self.division, self.progress = data, division, progress
        self.source = open_source(data.training_set(), data, seed, "data.train", world)
        self._steps: Generator[StepBatch, None, None] | None = None
        self._after: bytes | None = None  # a stream's state after the last step consumed

    def open(self) -> Generator[StepBatch, None, None]:
        if self._steps is None:
            state = self.state_dict()["stream"]
            self._steps = self.source.steps(self.division, self.progress.epoch, self.progress.cursor, state)
        return self._steps

    def next(self) -> StepBatch:
        return next(self._steps or self.open())

    def consumed(self, step: StepBatch) -> None:
        progress = self.progress
        progress.examples += step.size
        if step.last:
            progress.epoch, progress.cursor, self._after = progress.epoch + 1, 0, None
        else:
            progress.cursor, self._after = progress.cursor + step.size, step.state

    def redivide(self, division: BatchSplit) -> None:
        if division != self.division:
            self.close()
            self.division = division

    def close(self) -> None:
        if self._steps:
            self._steps.close()
        self._steps = None

    def state_dict(self) -> dict[str, Any]:
        return {"length": self.source.length, "stream": pickle.loads(self._after) if self._after else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["length"] != self.source.length:
            raise ConfigError(
                f"data.train had {state['length']} examples when the run was saved, and now has "
                f"{self.source.length}. For other data, start a new run with source=DIR."
            )
        self._after = pickle.dumps(state["stream"]) if state["stream"] else None
