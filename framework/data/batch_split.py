"""Dividing a global batch among ranks and microbatches. Every rank works it out alone."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from framework.core.loss import Microbatch


@dataclass(slots=True)
class StepBatch:
    microbatches: list[Microbatch]  # this rank's
    size: int  # examples over all ranks
    last: bool  # of its epoch
    state: Any = field(default=None)  # lets a stream go on after this step


@dataclass(frozen=True)
class BatchSplit:
    batch_size: int
    microbatches: int  # on each rank, of a full batch
    rank: int = 0
    ranks: int = 1
    cap: int | None = None  # the most examples that a microbatch may hold
    constant: bool = False  # whether a short batch must have as many microbatches as a full one

    @property
    def micro_size(self) -> int:
        return math.ceil(self.batch_size / (self.ranks * self.microbatches))

    def slices(self, size: int) -> Sequence[slice | None]:
        """This rank's microbatches in a batch of `size` examples. All ranks get equally many; None is empty."""
        return _slices(self, size)

    def balanced(self, sizes: Sequence[float]) -> list[np.ndarray | None]:
        """Like `slices`, but as positions chosen so that total sizes are even."""
        rounds, sizes = len(self.slices(len(sizes))), np.asarray(sizes).tolist()
        cap = self.cap or len(sizes)
        share = _even_out(range(len(sizes)), sizes, self.ranks, cap * rounds)[self.rank]
        return [np.array(sorted(part)) if part else None for part in _even_out(share, sizes, rounds, cap)]


@lru_cache(maxsize=256)
def _slices(division: BatchSplit, size: int) -> list[slice | None]:
    rounds, ranks = division.microbatches, division.ranks
    if not division.constant:
        rounds = min(rounds, math.ceil(size * rounds / division.batch_size))
    parts = min(size, rounds * ranks)
    # BatchNorm refuses a single example, so a short batch is not cut finer than pairs.
    pairs = max(1, size // 2)
    if division.batch_size >= 2 * ranks * division.microbatches and pairs * (division.cap or size) >= size:
        parts = min(parts, pairs)
    if not division.constant:
        rounds = math.ceil(parts / ranks)
    base, extra = divmod(size, parts)
    edges = [part * base + min(part, extra) for part in range(parts + 1)]
    mine = range(division.rank, rounds * ranks, ranks)
    return [slice(edges[part], edges[part + 1]) if part < parts else None for part in mine]


def _even_out(positions: Sequence[int], sizes: Sequence[float], count: int, cap: int) -> list[list[int]]:
    """Largest first, each into the lightest bin that has room."""
    bins: list[list[int]] = [[] for _ in range(count)]
    open_bins = [(0.0, 0, number) for number in range(count)]
    for position in sorted(positions, key=lambda position: -sizes[position]):
        load, held, number = heapq.heappop(open_bins)
        bins[number].append(position)
        if held + 1 < cap:
            heapq.heappush(open_bins, (load + sizes[position], held + 1, number))
    return bins


def filler(division: BatchSplit) -> slice:
    """The examples that stand in for an empty microbatch."""
    return slice(0, min(2, division.micro_size))
