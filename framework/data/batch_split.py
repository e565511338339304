"""Splitting a global batch among ranks and microbatches. Each rank works out its part without asking the others."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from framework.core.errors import require_count
from framework.core.loss import Microbatch


class Accumulation(Protocol):
    """What the `accumulation` setting takes."""

    def microbatches(self, share: int) -> int:
        """Return how many microbatches a rank makes of its `share` of a batch's examples."""


@dataclass
class FixedAccumulation(Accumulation):
    """Split each rank's share of a batch into a fixed number of microbatches.

    Args:
        steps: The number of microbatches.
    """

    steps: int = 1

    def __post_init__(self) -> None:
        require_count("accumulation.steps", self.steps)

    def microbatches(self, share: int) -> int:
        return self.steps


@dataclass
class MicroBatchAccumulation(Accumulation):
    """Split each rank's share of a batch into microbatches of a limited size.

    Args:
        size: The most examples in one forward pass.
    """

    size: int

    def __post_init__(self) -> None:
        require_count("accumulation.size", self.size)

    def microbatches(self, share: int) -> int:
        return math.ceil(share / self.size)


@dataclass
class AutoAccumulation(Accumulation):
    """Halve the microbatch each time that memory runs out. This works only with `parallel=DDP()`.

    Args:
        size: The examples in a microbatch at first. By default, a rank's whole share of the batch.
    """

    size: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            require_count("accumulation.size", self.size)

    def microbatches(self, share: int) -> int:
        return math.ceil(share / (self.size or share))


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


def split_batch(
    batch_size: int, accumulation: Accumulation, rank: int, ranks: int, min_microbatches: int = 0
) -> BatchSplit:
    """Divide a global batch among ranks and microbatches. A pipeline needs `min_microbatches` in every step."""
    share = math.ceil(batch_size / ranks)
    count = max(min(accumulation.microbatches(share), share), min_microbatches)
    return BatchSplit(batch_size, count, rank, ranks, getattr(accumulation, "size", None), min_microbatches > 0)
