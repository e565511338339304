"""Gradient accumulation: how many microbatches make one update. Each option only splits the global batch."""

import math
from dataclasses import dataclass
from typing import Protocol

from framework.core.errors import require_count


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
