"""The batches of training and of evaluation, whatever kind the dataset is."""

import pickle
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from framework.core.errors import ConfigError
from framework.core.tensors import map_tensors
from framework.data.batch_split import BatchSplit, StepBatch
from framework.data.indexed import IndexedSource
from framework.data.spec import Data, is_stream
from framework.data.streams import StreamSource
from framework.distributed.world import World

Batches = Generator[StepBatch, None, None]


def open_source(
    dataset: Any, data: Data, seed: int, key: str, world: World, in_order: bool = False
) -> IndexedSource | StreamSource:
    """The source of batches that suits a dataset. `key` names the dataset in errors."""
    if is_stream(dataset, key):
        return StreamSource(dataset, data, seed, key, world, in_order)
    return IndexedSource(dataset, data, seed, key)


def eval_batches(
    dataset: Any, data: Data, training: BatchSplit, seed: int, key: str, world: World, in_order: bool = False
) -> Batches:
    """Every example once, in index order. Each batch gives a rank one microbatch, by default of training's size."""
    size = data.eval_batch_size or training.micro_size
    split = BatchSplit(size * training.ranks, 1, training.rank, training.ranks, size)
    plain = replace(data, batch_size=split.batch_size, shuffle=False, drop_last=False, balance=False, group_by_length=0)
    return open_source(dataset, plain, seed, key, world, in_order).steps(split, once=True)


def move_batch(batch: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Put a microbatch on the device, with its floating-point tensors in `dtype` if one is given."""
    if dtype is None and device.type == "cpu":
        return batch
    return map_tensors(batch, partial(_move, device, dtype))


def _move(device: torch.device, dtype: torch.dtype | None, item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item.to(device)
    if device.type == "cuda" and item.is_cpu and not item.is_sparse:
        item = item.pin_memory()  # A copy from any other memory makes the host wait.
    item = item.to(device, non_blocking=True)
    return item.to(dtype) if dtype and item.is_floating_point() else item


class TrainLoader:
    """Hands out the training batches, and owns the position in the data.

    The position moves only in `advance`, so a step that fails leaves it where the last completed step ended.
    """

    def __init__(self, data: Data, split: BatchSplit, seed: int, world: World):
        self.data = data
        self.split = split
        self.source = open_source(data.training_set(), data, seed, "data.train", world)
        self.epoch = 0  # the passes completed over the data
        self.cursor = 0  # the examples consumed in the current pass
        self._stream_state: bytes | None = None  # a stream's pickled state at that position
        self._batches: Batches | None = None

    @property
    def epochs_done(self) -> float:
        """The passes over the data, with the part of the current one where the data's length is known."""
        return self.epoch + self.cursor / self.source.length if self.source.length else self.epoch

    def open(self) -> Batches:
        """Prepare to read from the current position. This refuses a stream that cannot go on from there."""
        if self._batches is None:
            self._batches = self.source.steps(self.split, self.epoch, self.cursor, self._unpickled_state())
        return self._batches

    def fetch(self) -> StepBatch | Exception:
        """Return the next batch. An error is returned too, because the step must still tell the other ranks of it."""
        try:
            return next(self._batches or self.open())
        except Exception as error:
            return error

    def advance(self, batch: StepBatch) -> None:
        """Move past a batch whose step is complete."""
        if batch.last:
            self.epoch += 1
            self.cursor = 0
            self._stream_state = None
        else:
            self.cursor += batch.size
            self._stream_state = batch.state

    def set_split(self, split: BatchSplit) -> None:
        """Divide the batches from the current position on in another way."""
        if split != self.split:
            self.close()
            self.split = split

    def close(self) -> None:
        """Stop any workers. The next `fetch` starts again from the current position."""
        if self._batches:
            self._batches.close()
        self._batches = None

    def _unpickled_state(self) -> Any:
        return pickle.loads(self._stream_state) if self._stream_state else None

    def state_dict(self) -> dict[str, Any]:
        per_rank = {"length": self.source.length, "stream": self._unpickled_state()}
        return {"epoch": self.epoch, "cursor": self.cursor, "per_rank": per_rank}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        per_rank = state["per_rank"]
        if per_rank["length"] != self.source.length:
            raise ConfigError(
                f"data.train had {per_rank['length']} examples when the run was saved, and now has "
                f"{self.source.length}. For other data, start a new run with source=DIR."
            )
        self.epoch = state["epoch"]
        self.cursor = state["cursor"]
        self._stream_state = pickle.dumps(per_rank["stream"]) if per_rank["stream"] else None
