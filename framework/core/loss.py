"""What a task returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Loss:
    """A sum, and what it is a sum over.

    The gradient is that of all totals over all weights, across microbatches and ranks. Each metric
    is a sum over the same weight, a `Mean`, `Sum`, `Max` or `Min`, a torchmetrics object, or a
    mapping of those.
    """

    total: Tensor
    weight: Tensor | float
    metrics: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Mean:
    """A metric with a weight of its own."""

    total: Tensor | float
    weight: Tensor | float


@dataclass(slots=True)
class Sum:
    value: Tensor | float


@dataclass(slots=True)
class Max:
    value: Tensor | float


@dataclass(slots=True)
class Min:
    value: Tensor | float


@dataclass(frozen=True)
class Histogram:
    """Counts between consecutive edges."""

    edges: list[float]
    counts: list[float]


@dataclass(slots=True)
class Microbatch:
    batch: Any
    size: int
    # A filler repeats real examples at zero weight, so that a rank with nothing to do stays in step.
    filler: bool = False


Task = Callable[[Any, Any], Any]
