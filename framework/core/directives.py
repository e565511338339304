"""What a callback can ask for. Each directive takes effect on all ranks at the same step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Directive:
    """Every directive has a `reason`, which is logged."""


@dataclass(frozen=True)
class Skip(Directive):
    """Do not apply this update."""

    reason: str


@dataclass(frozen=True)
class HoldSchedule(Directive):
    """Apply this update without advancing the schedule."""

    reason: str


@dataclass(frozen=True)
class OverrideClipping(Directive):
    """Clip this update to another global norm, or with `None` not at all."""

    max_norm: float | None
    reason: str


@dataclass(frozen=True)
class DropGradients(Directive):
    """Leave the matching parameters out of this update."""

    patterns: str | Sequence[str]
    reason: str


@dataclass(frozen=True)
class Set(Directive):
    """Change a live hyperparameter from now on, such as `lr_scale` or `head.weight_decay`."""

    key: str
    value: Any
    reason: str


@dataclass(frozen=True)
class Stop(Directive):
    """Make this step the run's last."""

    reason: str


@dataclass(frozen=True)
class Evaluate(Directive):
    reason: str


@dataclass(frozen=True)
class Save(Directive):
    """Save after this step. With `keep`, the checkpoint stays until this callback keeps another."""

    reason: str
    keep: bool = False


@dataclass(frozen=True)
class RollBack(Directive):
    """Return the weights and optimizer to a checkpoint, by default the newest.

    The step count, the schedule and the data go on, so the batches since then are not seen again.
    """

    reason: str
    step: int | None = None
