"""The order of an indexed dataset: a function of seed, epoch and position, in constant memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.core.seeds import derive

_SORTED_UP_TO = 2**14
_BLOCK = 2**14
_ROUNDS = 8


def _scramble(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64's output function. A library's generator could change between versions; this cannot."""
    bits = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(2)).astype(np.int64)


def permute(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """What a shuffle of `range(length)` holds at these positions."""
    if length <= _SORTED_UP_TO:
        return np.argsort(_scramble(np.arange(length), seed), kind="stable")[positions]
    # A Feistel network permutes a square a little larger than the dataset. Whatever lands outside goes again.
    side = math.isqrt(length - 1) + 1
    indices, outside = positions.copy(), np.arange(len(positions))
    while len(outside):
        left, right = np.divmod(indices[outside], side)
        for turn in range(_ROUNDS):
            left, right = right, (left + _scramble(right, derive(seed, turn))) % side
        indices[outside] = left * side + right
        outside = outside[indices[outside] >= length]
    return indices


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
