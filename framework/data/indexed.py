"""The batches of an indexed dataset: their order, and the reading of their examples.

Both the order and the examples' randomness follow from the seed and the position alone. So the whole state is the
epoch and the number of examples consumed in it, and a run resumes on any number of ranks or workers.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from framework.core import seeds
from framework.core.errors import require
from framework.core.loss import Microbatch
from framework.core.seeds import GENERATORS, derive_seed, random_state, reseed
from framework.data.batch_split import BatchSplit, StepBatch
from framework.data.collate import Collate
from framework.data.collate import collate as default_collate
from framework.data.spec import Data
from framework.data.workers import open_loader

_Sizes = Callable[[list[int]], Sequence[float]]

_BLOCK = 2**14  # positions whose indices are worked out at a time
_SORTED_UP_TO = 2**14  # the longest dataset that is shuffled by sorting random keys
_FEISTEL_ROUNDS = 8
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # an odd number whose multiples spread evenly over 64 bits
_LOW_63_BITS = 2**63 - 1
_IDLE_SEED = 0x5EED_0F1D_1E5E_ED01  # for the generators that a dataset is not expected to draw from


@dataclass(slots=True)
class _StepPlan:
    """Which examples this rank reads for one step."""

    epoch: int
    indices: list[np.ndarray]  # for each microbatch
    fillers: list[bool]  # for each microbatch
    size: int
    last: bool

    def assemble(self, batches: list[Any]) -> StepBatch:
        """Return the step, given the batch that was read for each microbatch."""
        microbatches = list(map(Microbatch, batches, map(len, self.indices), self.fillers))
        return StepBatch(microbatches, self.size, self.last)


class IndexedSource:
    """Makes the steps of a dataset that has `__len__` and `__getitem__`. `key` names the dataset in errors."""

    def __init__(self, dataset: Any, data: Data, seed: int, key: str):
        self.length = len(dataset)
        require(self.length, f"{key} is empty.")
        self._data = data
        self._sizes: _Sizes | None = getattr(dataset, "data_sizes", None)
        if data.sizes:
            self._sizes = partial(data.sizes, dataset)
        require(
            self._sizes or not (data.balance or data.group_by_length),
            "data.balance and data.group_by_length need sizes. Give the dataset a data_sizes(indices) "
            "method, or set data.sizes to a function of (dataset, indices).",
        )
        self.epoch_steps = epoch_steps(self.length, data, key)
        self._sampler = IndexSampler(dataset, data, seed, self._sizes)
        self._fetcher = Fetcher(dataset, data.collate, seed)

    def steps(
        self, split: BatchSplit, epoch: int = 0, cursor: int = 0, state: Any = None, *, once: bool = False
    ) -> Generator[StepBatch, None, None]:
        """Yield this rank's steps from `cursor` examples into `epoch`, without end or with `once` to the epoch's end.

        Only a stream has a `state`. Closing the generator ends its workers.
        """
        plans = self._plans(split, epoch, cursor, once)
        if not self._data.workers:
            for plan in plans:
                yield plan.assemble(self._fetcher[plan])
            return
        for_workers, plans = itertools.tee(plans)
        with open_loader(DataLoader, self._fetcher, self._data.workers, sampler=for_workers) as (_, loaded):
            yield from map(_StepPlan.assemble, plans, loaded)

    def _plans(self, split: BatchSplit, epoch: int, cursor: int, once: bool) -> Iterator[_StepPlan]:
        smallest_batch = split.batch_size if self._data.drop_last else 1
        parts_of_full_batch = split.slices(split.batch_size)
        filler = split.filler
        parts: Sequence[slice | np.ndarray | None]
        while True:
            stop = min(cursor + split.batch_size, self.length)
            indices = self._sampler.indices(epoch, cursor, stop)
            if self._data.balance and self._sizes:
                parts = split.balanced(self._sizes(indices.tolist()))
            elif len(indices) == split.batch_size:
                parts = parts_of_full_batch
            else:
                parts = split.slices(len(indices))
            mine = [indices[filler if part is None else part] for part in parts]
            last = self.length - stop < smallest_batch
            yield _StepPlan(epoch, mine, [part is None for part in parts], len(indices), last)
            cursor = stop
            if last:
                if once:
                    return
                epoch += 1
                cursor = 0


def epoch_steps(length: int, data: Data, key: str) -> int:
    """Return the number of steps in an epoch of `length` examples, and refuse an epoch that has none."""
    steps = length // data.batch_size if data.drop_last else math.ceil(length / data.batch_size)
    require(steps, f"{key} has {length} examples: not one batch of {data.batch_size}. Is drop_last set?")
    return steps


class IndexSampler:
    """Says which index stands at each position of an epoch. It holds one block of positions at a time."""

    def __init__(self, dataset: Any, data: Data, seed: int, sizes: _Sizes | None):
        self._dataset = dataset
        self._length = len(dataset)
        self._data = data
        self._seed = seed
        self._sizes = sizes if data.group_by_length else None
        self._block_size = data.group_by_length * data.batch_size or _BLOCK
        self._block = np.empty(0, np.int64)
        self._block_key: tuple[int, int] | None = None  # the epoch and the number of the block that is held

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        number, offset = divmod(start, self._block_size)
        if self._block_key != (epoch, number):
            self._block = self._compute_block(epoch, number)
            self._block_key = (epoch, number)
        head = self._block[offset : offset + stop - start]
        if start + len(head) == stop:
            return head
        later_starts = range(start + len(head), stop, self._block_size)
        tail = [self.indices(epoch, first, min(first + self._block_size, stop)) for first in later_starts]
        return np.concatenate([head, *tail])

    def _compute_block(self, epoch: int, number: int) -> np.ndarray:
        positions = np.arange(number * self._block_size, min((number + 1) * self._block_size, self._length))
        if hasattr(self._dataset, "indices_at"):  # A mixture has an order of its own.
            indices = self._dataset.indices_at(epoch * self._length + positions, self._seed, self._data.shuffle)
        elif self._data.shuffle:
            indices = permute(positions, self._length, derive_seed(self._seed, epoch))
        else:
            indices = positions
        count = len(indices) // self._data.batch_size
        if self._sizes is None or not count:
            return indices
        # Make full batches of similar sizes, in a random order. A short batch stays at the end of the epoch.
        full, short = np.split(indices, [count * self._data.batch_size])
        batches = full[np.argsort(self._sizes(full.tolist()), kind="stable")].reshape(count, -1)
        order = permute(np.arange(count), count, derive_seed(self._seed, epoch, number))
        return np.concatenate([batches[order].ravel(), short])


def permute(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """Return what a shuffle of `range(length)` holds at these positions, without storing a long shuffle."""
    if length <= _SORTED_UP_TO:
        return np.argsort(_scramble(np.arange(length), seed), kind="stable")[positions]
    # A Feistel network permutes a square a little larger than the dataset. Whatever lands outside goes through again.
    side = math.isqrt(length - 1) + 1
    indices = positions.copy()
    outside = np.arange(len(positions))
    while len(outside):
        left, right = np.divmod(indices[outside], side)
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, (left + _scramble(right, derive_seed(seed, turn))) % side
        indices[outside] = left * side + right
        outside = outside[indices[outside] >= length]
    return indices


def _scramble(values: np.ndarray, key: int) -> np.ndarray:
    """Hash with SplitMix64's output function. A library's generator could change between versions; this cannot."""
    bits = values.astype(np.uint64) * np.uint64(_GOLDEN_RATIO) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(2)).astype(np.int64)


class Fetcher:
    """Reads and collates examples, with the global generators seeded for each from the seed, epoch and index.

    Seeding all three generators takes longer than reading most examples. So the first batch shows which ones the
    dataset draws from, and later batches seed only those. A batch that draws from another one is read again.
    """

    def __init__(self, dataset: Any, collate: Collate | None, seed: int):
        self._dataset = dataset
        self._collate = collate or default_collate
        self._seed = seed
        self._read_batch = None if collate else _batch_reader(dataset)
        self._getitems = getattr(dataset, "__getitems__", None)
        self._used: list[seeds.Generator] | None = None  # None until the first batch has been read

    def __getitem__(self, plan: _StepPlan) -> list[Any]:
        """Return the batch of each microbatch. This makes the fetcher a dataset that a DataLoader's workers read."""
        if self._read_batch:
            return list(map(self._read_batch, plan.indices))
        epoch_seed = derive_seed(self._seed, "example", plan.epoch)
        return [self._fetch(epoch_seed, indices.tolist()) for indices in plan.indices]

    def _fetch(self, epoch_seed: int, indices: list[int]) -> Any:
        examples = self._read_seeding_used(epoch_seed, indices)
        if examples is None:
            examples = self._read_seeding_all(epoch_seed, indices)
        if self._collate is not default_collate:
            reseed(derive_seed(epoch_seed, indices[0]))
        return self._collate(examples)

    def _read_seeding_used(self, epoch_seed: int, indices: list[int]) -> list[Any] | None:
        """Seed only the generators that the dataset is known to use. Return None if that may not have been enough."""
        if self._used is None:
            return None
        idle = [generator for generator in GENERATORS if generator not in self._used]
        untouched = [_idle_probe(generator) for generator in idle]
        reseed(_IDLE_SEED, idle)
        if self._used:
            examples = []
            seeders = [generator.seed for generator in self._used]
            # This is the inner loop of most runs, so it calls as little as it can.
            for index, seed in zip(indices, _example_seeds(epoch_seed, indices)):
                for seeder in seeders:
                    seeder(seed)
                examples.append(self._getitems([index])[0] if self._getitems else self._dataset[index])
        else:
            examples = self._read(indices)
        return examples if untouched == [generator.probe() for generator in idle] else None

    def _read_seeding_all(self, epoch_seed: int, indices: list[int]) -> list[Any]:
        """Seed every generator for each example, and note the ones that the dataset draws from."""
        examples = []
        used = set(self._used or [])
        for index, seed in zip(indices, _example_seeds(epoch_seed, indices)):
            reseed(seed)
            before = random_state()
            examples += self._read([index])
            used |= {generator for generator, state in zip(GENERATORS, before) if generator.get() != state}
        self._used = list(used)
        return examples

    def _read(self, indices: list[int]) -> list[Any]:
        return self._getitems(indices) if self._getitems else [self._dataset[index] for index in indices]


def _example_seeds(epoch_seed: int, indices: list[int]) -> list[int]:
    return [(epoch_seed + index * _GOLDEN_RATIO) & _LOW_63_BITS for index in indices]


@cache
def _idle_probe(generator: seeds.Generator) -> object:
    """Return what a generator's probe shows if nothing has drawn from it since it got the idle seed."""
    generator.seed(_IDLE_SEED)
    return generator.probe()


def _batch_reader(dataset: Any) -> Callable[[np.ndarray], Any] | None:
    """Return a function from indices to a finished batch, if the dataset needs no work for each example."""
    getitem = type(dataset).__getitem__
    if getitem is TensorDataset.__getitem__:
        return partial(_select_rows, dataset)
    if getitem is Subset.__getitem__ and (read_inner := _batch_reader(dataset.dataset)):
        inner_indices = np.asarray(dataset.indices, dtype=np.int64) % max(1, len(dataset.dataset))
        return lambda indices: read_inner(inner_indices[indices])
    # A subclass that overrides only `__getitem__` expects it to be called, so one class must define both methods.
    owner = next(cls for cls in type(dataset).__mro__ if "__getitem__" in vars(cls))
    return dataset.get_batch if "get_batch" in vars(owner) and getattr(owner, "batched", False) else None


def _select_rows(dataset: TensorDataset, indices: np.ndarray) -> list[torch.Tensor]:
    rows = torch.from_numpy(indices)
    return [tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device)) for tensor in dataset.tensors]
