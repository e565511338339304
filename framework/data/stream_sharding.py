"""The shard of a stream that one loader worker of one rank reads. This code runs in the workers, if there are any."""

import copy
import itertools
import pickle
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from framework.compat.loaders import has_shuffle_buffer, pose_as_only_worker
from framework.core.seeds import GENERATORS, derive_seed, random_state, reseed
from framework.data.batch_split import BatchSplit
from framework.data.collate import Collate
from framework.data.collate import collate as default_collate

_REPLAYED_AT_ONCE = 1024  # examples


class LoadedMicrobatch(NamedTuple):
    """A `Microbatch` as a tuple, because a DataLoader pins the tensors in tuples but not those in dataclasses."""

    batch: Any
    size: int
    filler: bool


class LoadedStep(NamedTuple):
    """What a shard yields for one step. Only a `StridedShard` fills in the last two fields."""

    microbatches: list[LoadedMicrobatch]
    size: int  # the number of examples that were read from the stream
    fingerprint: int = 0  # a checksum of the first examples that this worker read
    state: bytes | None = None  # the reader's pickled state after this step


def is_hugging_face(stream: object) -> bool:
    """Return whether a stream comes from the `datasets` library, without importing that."""
    return any(cls.__module__.startswith("datasets.") for cls in type(stream).__mro__)


def is_stateful(stream: object) -> bool:
    """Return whether a stream's own state is enough to resume it exactly. Any other is replayed up to its position."""
    if is_hugging_face(stream):
        return not has_shuffle_buffer(stream)  # Its state leaves out the examples in the buffer.
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


class StreamReader:
    """Reads a stream under a random state of its own, so that what it yields depends on the seed alone."""

    def __init__(self, stream: Any, seed: int, state: dict[str, Any] | None):
        self.position = 0  # the number of examples taken
        self._stream = stream
        self._stateful = is_stateful(stream)
        self._examples: Iterator[Any] | None = None
        reseed(seed)
        if state and self._stateful:
            stream.load_state_dict(copy.deepcopy(state["stream"]))
            self._random_state = state["random"]
            self.position = state["position"]
        else:
            self._random_state = random_state()
        while state and self.position < state["position"]:
            if not self.take(min(_REPLAYED_AT_ONCE, state["position"] - self.position)):
                break

    def take(self, count: int) -> list[Any]:
        """Return the next `count` examples, or fewer at the end of the stream."""
        for generator, state in zip(GENERATORS, self._random_state):
            generator.put(state)
        if self._examples is None:
            self._examples = iter(self._stream)
        taken = []
        for _ in range(count):
            try:
                taken.append(next(self._examples))
            except StopIteration:
                self._examples = iter(())  # A hand-written iterator might start again if it were asked once more.
                break
        self._random_state = random_state()
        self.position += len(taken)
        return taken

    def state_dict(self) -> dict[str, Any]:
        if not self._stateful:
            return {"position": self.position}
        return {"position": self.position, "random": self._random_state, "stream": self._stream.state_dict()}


@dataclass(eq=False)
class _Shard(IterableDataset[LoadedStep]):
    stream: Any
    collate: Collate | None
    split: BatchSplit
    seed: int
    start: dict[str, Any] | None = None  # the state that the reader resumes from

    def _microbatches(self, examples: list[Any], position: int) -> list[LoadedMicrobatch]:
        """Collate this rank's part of the examples that were read up to `position`."""
        microbatches = []
        for number, part in enumerate(self.split.slices(len(examples))):
            # A filler's examples are copied, because a collate function may change them in place.
            chosen = examples[part] if part else copy.deepcopy(examples[self.split.filler])
            if self.collate:
                reseed(derive_seed(self.seed, position, self.split.rank, number))
            batch = (self.collate or default_collate)(chosen)
            microbatches.append(LoadedMicrobatch(batch, len(chosen), filler=part is None))
        return microbatches


class StridedShard(_Shard):
    """Reads the whole stream. Workers take its global batches in turn, and each rank keeps its part of them."""

    def __iter__(self) -> Iterator[LoadedStep]:
        info = get_worker_info()
        if info:  # A stream that would divide itself among workers must yield everything.
            pose_as_only_worker(self.stream, self.seed % 2**32)
        reader = StreamReader(self.stream, self.seed, self.start)
        for number in itertools.count():
            examples = reader.take(self.split.batch_size)
            if not examples:
                return
            if number == 0:
                fingerprint = _checksum(examples)
            if info is None or number % info.num_workers == info.id:
                state = pickle.dumps(reader.state_dict())
                yield LoadedStep(self._microbatches(examples, reader.position), len(examples), fingerprint, state)


class SelfDividedShard(_Shard):
    """Keeps all that it reads, because the stream divides itself among ranks and workers."""

    _reader: StreamReader | None = None

    def __iter__(self) -> Iterator[LoadedStep]:
        while True:
            self._reader = self._reader or StreamReader(self.stream, self.seed, self.start)
            examples = self._reader.take(self.split.batch_size)
            if not examples:
                return
            yield LoadedStep(self._microbatches(examples, self._reader.position), len(examples))

    def state_dict(self) -> dict[str, Any]:
        # The state is in a list, because torchdata takes mappings apart to send only their changes.
        return {"reader": [copy.deepcopy(self._reader.state_dict()) if self._reader else self.start]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        (self.start,) = state["reader"]
        self._reader = None


def _checksum(value: Any, crc: int = 0) -> int:
    """Return a CRC of the numbers and text in nested examples."""
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return _checksum(value.tolist(), crc) if value.dtype == object else zlib.crc32(value.tobytes(), crc)
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(value).encode(), crc)
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, list | tuple):
        value = getattr(value, "__dict__", {}).values()
    for item in value:
        crc = _checksum(item, crc)
    return crc
