"""Reading examples by index, with their randomness seeded by seed, epoch and index."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from framework.core.seeds import GENERATORS, Generator, derive, random_state, reseed
from framework.data.collate import collate as default_collate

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
        self.used: list[Generator] | None = None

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

    def _seeded(self, base: int, indices: list[int], generators: list[Generator]) -> list[Any]:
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
def _fresh(generator: Generator) -> Any:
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
