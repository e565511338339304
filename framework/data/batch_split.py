"""Splitting a global batch among ranks and microbatches. Each rank works out its part without asking the others."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framework.core.loss import Microbatch


@dataclass(slots=True)
class StepBatch:
    """One rank's part of the batch of one step."""

    microbatches: list[Microbatch]
    size: int  # the number of examples over all ranks
    last: bool  # whether this step ends its epoch
    state: bytes | None = None  # for a stream, the pickled state from which it goes on after this step


@dataclass(frozen=True)
class BatchSplit:
    """How one data-parallel rank takes its microbatches from a global batch."""

    batch_size: int
    microbatches: int  # how many each rank makes of a full batch
    rank: int = 0
    ranks: int = 1
    cap: int | None = None  # the most examples that a microbatch may hold
    constant: bool = False  # whether a short batch must have as many microbatches as a full one

    @property
    def micro_size(self) -> int:
        """The examples in the largest microbatch of a full batch."""
        return math.ceil(self.batch_size / (self.ranks * self.microbatches))

    @property
    def filler(self) -> slice:
        """The examples that a rank runs at zero weight in place of an empty microbatch."""
        return slice(0, min(2, self.micro_size))

    def slices(self, size: int) -> list[slice | None]:
        """Return this rank's microbatches in a batch of `size` examples. All ranks get equally many; None is empty."""
        per_rank = self.microbatches
        if not self.constant:
            per_rank = min(per_rank, math.ceil(size * per_rank / self.batch_size))
        parts = min(size, per_rank * self.ranks)
        # BatchNorm refuses a single example. So if a full batch has none alone, a short one is cut no finer than pairs.
        pairs = max(1, size // 2)
        if self.batch_size >= 2 * self.ranks * self.microbatches and pairs * (self.cap or size) >= size:
            parts = min(parts, pairs)
        if not self.constant:
            per_rank = math.ceil(parts / self.ranks)
        smallest, extra = divmod(size, parts)
        edges = [part * smallest + min(part, extra) for part in range(parts + 1)]
        mine = range(self.rank, per_rank * self.ranks, self.ranks)
        return [slice(edges[part], edges[part + 1]) if part < parts else None for part in mine]

    def balanced(self, sizes: Sequence[float]) -> list[np.ndarray | None]:
        """Like `slices`, but return positions in the batch, chosen so that the examples' `sizes` add up evenly."""
        sizes = np.asarray(sizes).tolist()
        per_rank = len(self.slices(len(sizes)))
        cap = self.cap or len(sizes)
        share = _even_out(range(len(sizes)), sizes, self.ranks, cap * per_rank)[self.rank]
        return [np.array(sorted(part)) if part else None for part in _even_out(share, sizes, per_rank, cap)]


def _even_out(positions: Sequence[int], sizes: Sequence[float], count: int, cap: int) -> list[list[int]]:
    """Deal positions into `count` bins of at most `cap`: the largest first, each into the lightest bin with room."""
    bins: list[list[int]] = [[] for _ in range(count)]
    open_bins = [(0.0, 0, number) for number in range(count)]
    for position in sorted(positions, key=lambda position: -sizes[position]):
        load, held, number = heapq.heappop(open_bins)
        bins[number].append(position)
        if held + 1 < cap:
            heapq.heappush(open_bins, (load + sizes[position], held + 1, number))
    return bins
