"""What a callback can listen to. `BatchReady` goes to a method named `on_batch_ready`, and so on."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.core.loss import Loss

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from framework.core.catalog import Catalog


@dataclass(frozen=True, kw_only=True)
class Event:
    run: Any  # the framework.engine.run.Run
    epoch: int  # counted from 0
    step: int  # the step that the event belongs to, numbered as in the logs
    updates: int  # applied so far
    microbatch: int | None = None
    microbatches: int
    rank: int
    world_size: int

    @property
    def model(self) -> nn.Module:
        return self.run.model

    @property
    def optimizer(self) -> Optimizer:
        """The main optimizer. `run.optimizers.members` lists all of them."""
        return self.run.optimizers.members[0]

    @property
    def catalog(self) -> Catalog:
        return self.run.catalog

    def log(self, values: Mapping[str, Any]) -> None:
        """Write numbers or `Histogram`s to the trackers at this step. Rank 0's values are the ones kept."""
        self.run.logbook.note(self.step, values)


@dataclass(frozen=True, kw_only=True)
class RunStart(Event):
    """Sent at each start, after any checkpoint has been restored."""


@dataclass(frozen=True, kw_only=True)
class BatchReady(Event):
    """A microbatch is on the device."""

    batch: Any


@dataclass(frozen=True, kw_only=True)
class LossComputed(Event):
    batch: Any
    loss: Loss


@dataclass(frozen=True, kw_only=True)
class BackwardDone(Event):
    """A microbatch has been added to this rank's `.grad`s, which are still raw sums."""


@dataclass(frozen=True, kw_only=True)
class GradientEvent(Event):
    """The gradients are reduced. A `.grad` is still raw; `gradient` gives its true value."""

    gradients: Any  # the framework.optim.gradients.Gradients

    def gradient(self, name: str) -> Tensor | None:
        """A scaled copy, so that looking never changes the update."""
        return self.gradients.scaled(self.catalog[name])

    @property
    def grad_norm(self) -> float:
        """The global norm before clipping."""
        return float(self.gradients.norm)


@dataclass(frozen=True, kw_only=True)
class GradientsUnscaled(GradientEvent):
    """The last moment to override clipping."""


@dataclass(frozen=True, kw_only=True)
class GradientsClipped(GradientEvent):
    pass


@dataclass(frozen=True, kw_only=True)
class UpdateStarting(GradientEvent):
    """The last moment to skip this update."""


@dataclass(frozen=True, kw_only=True)
class StepDone(Event):
    applied: bool
    reason: str | None  # why it was skipped
    loss: float  # over all ranks
    weight: float
    grad_norm: float
    lr: float


@dataclass(frozen=True, kw_only=True)
class MetricsLogged(Event):
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Evaluated(Event):
    metrics: Mapping[str, float]
    score: float | None  # the objective's value
    best: bool


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    path: Path


@dataclass(frozen=True, kw_only=True)
class RunEnd(Event):
    status: str


BEFORE_CLIPPING = (BatchReady, LossComputed, BackwardDone, GradientsUnscaled)
BEFORE_UPDATE = (GradientsClipped, UpdateStarting)
EVERY_STEP = (*BEFORE_CLIPPING, *BEFORE_UPDATE, StepDone)
HANDLERS: dict[str, type[Event]] = {
    "on" + re.sub("([A-Z])", r"_\1", kind.__name__).lower(): kind
    for kind in (RunStart, *EVERY_STEP, MetricsLogged, Evaluated, CheckpointSaved, RunEnd)
}
