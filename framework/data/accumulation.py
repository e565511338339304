"""How many microbatches make one update. Each option only divides the global batch."""

import math
from dataclasses import dataclass
from typing import Protocol

from framework.core.errors import require_count


class Accumulation(Protocol):
    def microbatches(self, share: int) -> int:
        """How many microbatches a rank makes of its `share` of examples."""


@dataclass
class FixedAccumulation:
    steps: int = 1

    def __post_init__(self) -> None:
        require_count("accumulation.steps", self.steps)

    def microbatches(self, share: int) -> int:
        return self.steps


@dataclass
class MicroBatchAccumulation:
    """At most `size` examples in a forward pass."""

    size: int

    def __post_init__(self) -> None:
        require_count("accumulation.size", self.size)

    def microbatches(self, share: int) -> int:
        return math.ceil(share / self.size)


@dataclass
class AutoAccumulation:
    """Starts from `size`, or a rank's whole share, and halves the microbatch when memory runs out."""

    size: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            require_count("accumulation.size", self.size)

    def microbatches(self, share: int) -> int:
        return math.ceil(share / (self.size or share))
