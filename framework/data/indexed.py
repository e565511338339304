"""The steps of an indexed dataset. Its whole state is the epoch and the examples consumed in it."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from framework.core import seeds
from framework.core.errors import require
from framework.core.loss import Microbatch
from framework.core.seeds import GENERATORS, derive, random_state, reseed
from framework.data.batch_split import BatchSplit, StepBatch, filler
from framework.data.collate import collate as default_collate
from framework.data.permutation import permute
from framework.data.spec import Data
from framework.data.workers import loading

# The epoch, this rank's microbatches as (indices, filler), the global size, and whether the epoch ends.
Plan = tuple[int, list[tuple[np.ndarray, bool]], int, bool]


class IndexedSource:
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


_BLOCK = 2**14


class IndexSampler:
    def __init__(
        self,
        dataset: Any,
        seed: int,
        shuffle: bool,
        batch_size: int,
        group: int = 0,
        sizes: Callable[[list[int]], Sequence[float]] | None = None,
    ):
        self.dataset, self.length, self.seed, self.shuffle = dataset, len(dataset), seed, shuffle
        self.batch_size, self.sizes = batch_size, sizes if group else None
        self.block = group * batch_size or _BLOCK
        self._cached: tuple[int, int] | None = None
        self._indices = np.empty(0, np.int64)

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        number, offset = divmod(start, self.block)
        if self._cached != (epoch, number):
            self._cached, self._indices = (epoch, number), self._compute(epoch, number)
        head = self._indices[offset : offset + stop - start]
        if start + len(head) == stop:
            return head
        rest = range(start + len(head), stop, self.block)
        return np.concatenate([head, *(self.indices(epoch, at, min(at + self.block, stop)) for at in rest)])

    def _compute(self, epoch: int, number: int) -> np.ndarray:
        positions = np.arange(number * self.block, min((number + 1) * self.block, self.length))
        if hasattr(self.dataset, "indices_at"):
            indices = self.dataset.indices_at(epoch * self.length + positions, self.seed, self.shuffle)
        else:
            indices = permute(positions, self.length, derive(self.seed, epoch)) if self.shuffle else positions
        if self.sizes is None:
            return indices
        # Batches of similar sizes, in a random order. A short batch stays at the end of the epoch.
        whole = len(indices) // self.batch_size
        full = indices[: whole * self.batch_size]
        if whole:
            batches = full[np.argsort(self.sizes(full.tolist()), kind="stable")].reshape(whole, -1)
            full = batches[permute(np.arange(whole), whole, derive(self.seed, epoch, number))].ravel()
        return np.concatenate([full, indices[len(full) :]])


_ODD, _BITS = 0x9E3779B97F4A7C15, 2**63 - 1
_IDLE_SEED = 0x5EED_0F1D_1E5E_ED01


class Fetcher:
    """Seeding all three global generators takes longer than reading most examples. So the first batch
    shows which generators the dataset draws from, and later batches seed only those. A batch that
    touches another one is read again.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int):
        self.dataset, self.collate, self.seed = dataset, collate or default_collate, seed
        self.at_once = None if collate else _at_once(dataset)
        self._many = getattr(dataset, "__getitems__", None)
        self.used: list[seeds.Generator] | None = None

    def __call__(self, epoch: int, indices: np.ndarray) -> Any:
        if self.at_once:
            return self.at_once(indices)
        base, listed = derive(self.seed, "example", epoch), indices.tolist()
        examples = None
        if self.used is not None:
            idle = [generator for generator in GENERATORS if generator not in self.used]
            untouched = [_fresh(generator) for generator in idle]
            reseed(_IDLE_SEED, idle)
            examples = self._seeded(base, listed, self.used) if self.used else self._read(listed)
            if untouched != [generator.probe() for generator in idle]:
                examples = None
        if examples is None:
            examples = self._watched(base, listed)
        if self.collate is not default_collate:
            reseed(derive(base, listed[0]))
        return self.collate(examples)

    def _read(self, indices: list[int]) -> list[Any]:
        return self._many(indices) if self._many else [self.dataset[index] for index in indices]

    def _seeded(self, base: int, indices: list[int], generators: list[seeds.Generator]) -> list[Any]:
        examples, seeders, dataset = [], [generator.seed for generator in generators], self.dataset
        # The inner loop of most runs, so it calls as little as it can.
        for index, seed in zip(indices, _example_seeds(base, indices)):
            for seeder in seeders:
                seeder(seed)
            examples.append(self._many([index])[0] if self._many else dataset[index])
        return examples

    def _watched(self, base: int, indices: list[int]) -> list[Any]:
        examples, used = [], set(self.used or [])
        for index, seed in zip(indices, _example_seeds(base, indices)):
            reseed(seed)
            before = random_state()
            examples += self._read([index])
            used |= {generator for generator, state in zip(GENERATORS, before) if generator.get() != state}
        self.used = list(used)
        return examples


def _example_seeds(base: int, indices: list[int]) -> list[int]:
    return [(base + index * _ODD) & _BITS for index in indices]


@cache
def _fresh(generator: seeds.Generator) -> Any:
    generator.seed(_IDLE_SEED)
    return generator.probe()


def _at_once(dataset: Any) -> Callable[[np.ndarray], Any] | None:
    """A function from indices to a finished batch, for datasets that need no work per example."""
    getter = type(dataset).__getitem__
    if getter is TensorDataset.__getitem__:

        def rows(indices: np.ndarray) -> list[torch.Tensor]:
            chosen = torch.from_numpy(indices)
            return [each.index_select(0, chosen if each.is_cpu else chosen.to(each.device)) for each in dataset.tensors]

        return rows
    if getter is Subset.__getitem__ and (inner := _at_once(dataset.dataset)):
        mapping = np.asarray(dataset.indices, dtype=np.int64) % max(1, len(dataset.dataset))
        return lambda indices: inner(mapping[indices])
    # A subclass that changes __getitem__ alone expects it to be called.
    owner = next(kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind))
    return dataset.get_batch if "get_batch" in vars(owner) and getattr(owner, "batched", False) else None
