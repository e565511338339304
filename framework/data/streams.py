"""The batches of a stream, which is divided exactly once among ranks and workers.

A shard reads the stream for one loader worker of one rank. `StreamSource` makes the run's steps from the shards.
"""

import copy
import itertools
import pickle
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from framework.compat.loaders import is_split_by_node, pose_as_only_worker
from framework.core.errors import ConfigError, RunError, require
from framework.core.loss import Microbatch
from framework.core.seeds import GENERATORS, derive_seed, random_state, reseed
from framework.data.batch_split import BatchSplit, StepBatch
from framework.data.collate import Collate
from framework.data.collate import collate as default_collate
from framework.data.indexed import epoch_steps
from framework.data.spec import Data, is_hugging_face, is_stateful
from framework.data.workers import open_loader
from framework.distributed.world import World

_REPLAYED_AT_ONCE = 1024  # examples
T = TypeVar("T")
_Epoch = Generator[StepBatch, None, bool]  # It returns whether the epoch had any step.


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


class StreamReader:
    """Reads a stream under a random state of its own, so that what it yields depends on the seed alone."""

    def __init__(self, stream: Any, seed: int, state: dict[str, Any] | None):
        self.position = 0  # the number of examples taken
        self._stream = stream
        self._stateful = is_stateful(stream)
        self._examples: Iterator[Any] | None = None
        reseed(seed)
        self._random_state = random_state()
        if state and self._stateful:
            stream.load_state_dict(copy.deepcopy(state["stream"]))
            self._random_state = state["random"]
            self.position = state["position"]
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


class _Supply(NamedTuple):
    """What one data-parallel rank has read from a stream that divides itself."""

    rank: int
    size: int  # its examples for this step
    has_more: bool


class StreamSource:
    """Makes the steps of a dataset that has only `__iter__`. `key` names the dataset in errors.

    Taking an epoch's first step is collective, and so is taking any step of a stream that divides itself.
    With `in_order`, a Hugging Face stream is not left to divide itself, so that its examples keep their order.
    """

    def __init__(self, stream: Any, data: Data, seed: int, key: str, world: World, in_order: bool = False):
        require(
            not (data.balance or data.group_by_length),
            f"data.balance and data.group_by_length need an indexed dataset, but {key} is a stream.",
        )
        self._stream = stream
        self._data = data
        self._seed = seed
        self._key = key
        self._world = world
        hugging_face = is_hugging_face(stream)
        unsplit = hugging_face and not is_split_by_node(stream)
        self._divides_itself = getattr(stream, "divides_itself", hugging_face and not (in_order and unsplit))
        self._needs_split_by_node = self._divides_itself and unsplit
        self.length = len(stream) if hasattr(stream, "__len__") and not self._divides_itself else None
        self.epoch_steps = None if self.length is None else epoch_steps(self.length, data, key)
        self._initial_state = copy.deepcopy(stream.state_dict()) if is_stateful(stream) and not hugging_face else None

    def steps(
        self, split: BatchSplit, epoch: int = 0, cursor: int = 0, state: Any = None, *, once: bool = False
    ) -> Generator[StepBatch, None, None]:
        """Yield this rank's steps from `epoch` on, without end or with `once` to the epoch's end.

        To go on after a step, give its unpickled `state`. Only an indexed dataset goes by `cursor`.
        """
        if self._divides_itself and state and state["layout"] != self._layout(split):
            raise ConfigError(
                f"{self._key} divides itself, so in the middle of an epoch it cannot be divided anew. It was saved "
                f"with {state['layout']}; now there are {self._layout(split)}."
            )
        require(
            not self._divides_itself or self._needs_split_by_node or split.ranks == self._world.size,
            f"{self._key} divides itself by rank, but tensor and pipeline parallel ranks must share their examples.",
        )
        return self._epochs(split, epoch, state, once)

    def _layout(self, split: BatchSplit) -> str:
        return f"{split.ranks} ranks of {max(1, self._data.workers)} workers"

    def _epochs(self, split: BatchSplit, epoch: int, state: Any, once: bool) -> Generator[StepBatch, None, None]:
        read_epoch = self._self_divided_epoch if self._divides_itself else self._strided_epoch
        while True:
            stream = self._stream
            if self._needs_split_by_node:
                from datasets.distributed import split_dataset_by_node

                stream = split_dataset_by_node(stream, split.rank, split.ranks)
            if self._initial_state is not None:
                stream.load_state_dict(copy.deepcopy(self._initial_state))
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(epoch)
            had_steps = yield from read_epoch(stream, split, derive_seed(self._seed, "stream", epoch), state)
            if not had_steps:
                raise RunError(f"{self._key} yielded {'no full batch' if self._data.drop_last else 'no examples'}.")
            if once:
                return
            epoch += 1
            state = None

    def _strided_epoch(self, stream: Any, split: BatchSplit, seed: int, state: Any) -> _Epoch:
        """Yield the steps of a stream that every rank and worker reads in full."""
        smallest_batch = split.batch_size if self._data.drop_last else 1
        with self._open(StridedShard(stream, self._data.collate, split, seed, state)) as (_, loaded):
            # A run that resumes in the middle of an epoch needs a step to end it with, even a short one.
            steps = (step for step in loaded if step.size >= smallest_batch or state)
            step = self._on_all_ranks(lambda: next(steps, None))
            fingerprints = set(self._world.all_gather_object(step.fingerprint if step else None))
            if fingerprints == {None}:
                return False
            while True:
                if step is None or fingerprints != {step.fingerprint}:
                    raise RunError(
                        f"The copies of {self._key} on different ranks or workers yield different examples, so "
                        "dividing it would lose some. If it takes its own share by rank and worker, give it the "
                        "attribute divides_itself = True. If it has a random generator of its own, seed it."
                    )
                following = next(steps, None)  # Only reading ahead shows whether this step ends the epoch.
                last = following is None or following.size < smallest_batch
                yield StepBatch([Microbatch(*each) for each in step.microbatches], step.size, last, step.state)
                if last:
                    return True
                step = following

    def _self_divided_epoch(self, stream: Any, split: BatchSplit, seed: int, state: Any) -> _Epoch:
        """Yield the steps of a stream that takes its own share. The epoch lasts until every rank has run out."""
        smallest_share, extra = divmod(split.batch_size, split.ranks)
        require(smallest_share, f"{self._key} divides itself, so data.batch_size must be at least the number of ranks.")
        share = smallest_share + 1 if split.rank < extra else smallest_share
        own_split = replace(split, batch_size=share, rank=0, ranks=1, constant=True)
        shard = SelfDividedShard(stream, self._data.collate, own_split, seed)
        with self._open(shard, state["loader"] if state else None) as (loader, loaded):
            steps = (step for step in loaded if step.size == share or not self._data.drop_last)
            step = self._on_all_ranks(lambda: next(steps, None))
            following = None

            def read_ahead() -> _Supply:
                nonlocal following
                following = next(steps, None)
                return _Supply(split.rank, step.size if step else 0, following is not None)

            while True:
                state_after = pickle.dumps({"layout": self._layout(split), "loader": loader.state_dict()})
                # The set counts ranks that share their examples only once.
                supplies = set(self._world.run_on_all_ranks(read_ahead))
                size = sum(supply.size for supply in supplies)
                if not size:
                    return False
                microbatches = [Microbatch(*each) for each in step.microbatches] if step else []
                if not all(supply.size for supply in supplies):
                    # The ranks that have run out borrow their fillers from the first rank that has not.
                    lent, *_ = next(offer for offer in self._world.all_gather_object(microbatches[:1]) if offer)
                    microbatches = microbatches or [replace(lent, filler=True) for _ in range(split.microbatches)]
                last = not any(supply.has_more for supply in supplies)
                yield StepBatch(microbatches, size, last, state_after)
                if last:
                    return True
                step = following

    @contextmanager
    def _open(self, shard: Any, state: Any = None) -> Iterator[tuple[StatefulDataLoader, Iterator[LoadedStep]]]:
        with ExitStack() as stack:
            opening = open_loader(StatefulDataLoader, shard, self._data.workers, state)
            yield self._on_all_ranks(lambda: stack.enter_context(opening))

    def _on_all_ranks(self, action: Callable[[], T]) -> T:
        """Return this rank's result of `action`. If it fails on one rank it fails on all, so none is left waiting."""
        results: list[T] = []
        self._world.run_on_all_ranks(lambda: results.append(action()))
        return results[0]
