"""Callbacks, and the events that they handle. `BatchReady` goes to a method named `on_batch_ready`, and so on."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.core.catalog import Catalog
from framework.core.directives import Directive
from framework.core.loss import Histogram, Loss
from framework.engine.view import RunView
from framework.optim.gradients import Gradients

Loggable = Mapping[str, float | Tensor | Histogram]
Answer = Directive | Sequence[Directive] | None


@dataclass(frozen=True, kw_only=True)
class Event:
    """What every event has.

    Attributes:
        run: A read-only view of the run.
        epoch: The pass over the data, counted from 0.
        step: The step that the event belongs to, numbered as in the logs. The first is 1, and a run starts at 0.
        updates: The updates that have been applied so far.
        microbatch: The microbatch's number on this rank, from 0, or None if the event is not about one.
        microbatches: How many microbatches this rank has in the step.
        rank: This process's rank.
        world_size: The number of ranks.
    """

    run: RunView
    epoch: int
    step: int
    updates: int
    microbatch: int | None = None
    microbatches: int
    rank: int
    world_size: int
    _log: Callable[[int, Loggable], None] = field(repr=False)

    @property
    def model(self) -> nn.Module:
        """The model itself, with no wrapper around it."""
        return self.run.model

    @property
    def optimizer(self) -> Optimizer:
        """The main optimizer. `run.optimizers` has all of them."""
        return self.run.optimizers[0]

    @property
    def catalog(self) -> Catalog:
        """The model's parameters by name, each with its kind, layer and group."""
        return self.run.catalog

    def log(self, values: Loggable) -> None:
        """Write numbers or `Histogram`s to metrics.jsonl and the trackers, at this step. Rank 0's are kept."""
        self._log(self.step, values)


@dataclass(frozen=True, kw_only=True)
class RunStart(Event):
    """The run starts or continues. Any checkpoint has been restored.

    Attributes:
        resumed: Whether a checkpoint was restored, and with it the callback's own state.
    """

    resumed: bool


@dataclass(frozen=True, kw_only=True)
class BatchReady(Event):
    """A microbatch is on the device. Only ranks that have examples get this event.

    Attributes:
        batch: What the task is about to be given.
    """

    batch: Any


@dataclass(frozen=True, kw_only=True)
class LossComputed(Event):
    """The task has returned, and the backward pass is next. Only ranks that have examples get this event.

    Attributes:
        batch: What the task was given.
        loss: What it returned. A bare mean has been turned into a sum and a weight.
    """

    batch: Any
    loss: Loss


@dataclass(frozen=True, kw_only=True)
class BackwardDone(Event):
    """A microbatch has been added to this rank's `.grad`s. Only ranks that have examples get this event."""


@dataclass(frozen=True, kw_only=True)
class GradientEvent(Event):
    """The gradients are reduced over all ranks. Each `.grad` is still a raw sum; `gradient` gives its true value."""

    _gradients: Gradients = field(repr=False)

    def gradient(self, name: str) -> Tensor | None:
        """The true gradient of a parameter, if it has one. It is a copy, so looking never changes the update."""
        return self._gradients.scaled(self.catalog[name])

    def divisor(self, name: str) -> float:
        """What a parameter's `.grad` must be divided by to be its true gradient. This copies nothing."""
        return float(self._gradients.divisor_of(self.catalog[name]))

    @property
    def grad_norm(self) -> float:
        """The global norm before clipping."""
        return float(self._gradients.norm)


@dataclass(frozen=True, kw_only=True)
class GradientsUnscaled(GradientEvent):
    """The gradients are about to be clipped. This is the last moment for `OverrideClipping`."""


@dataclass(frozen=True, kw_only=True)
class GradientsClipped(GradientEvent):
    """The gradients have been clipped, and `gradient` shows the result."""


@dataclass(frozen=True, kw_only=True)
class UpdateStarting(GradientEvent):
    """The optimizer is about to step. This is the last moment for `Skip`, `HoldSchedule` and `DropGradients`."""


@dataclass(frozen=True, kw_only=True)
class StepDone(Event):
    """The update was applied or skipped. Of a step function's updates, this describes the first.

    Attributes:
        applied: Whether the weights were updated.
        reason: Why not, if the update was skipped.
        loss: The mean loss of the whole batch, over all ranks.
        weight: The sum of the weights behind that mean.
        grad_norm: The global gradient norm before clipping.
        lr: The learning rate of the first parameter group.
    """

    applied: bool
    reason: str | None
    loss: float
    weight: float
    grad_norm: float
    lr: float


@dataclass(frozen=True, kw_only=True)
class MetricsLogged(Event):
    """A row of training metrics has been written.

    Attributes:
        metrics: The row.
    """

    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Evaluated(Event):
    """The validation sets have been scored.

    Attributes:
        metrics: The `val/` metrics.
        score: The objective's value, or None if the run has none.
        best: Whether that is the best so far.
    """

    metrics: Mapping[str, float]
    score: float | None
    best: bool


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """A checkpoint is on the disk. Handling this event makes training wait for each save.

    Attributes:
        path: The checkpoint's folder.
    """

    path: Path


@dataclass(frozen=True, kw_only=True)
class RunEnd(Event):
    """This start of the run ends, other than by a failure. It is too late for directives.

    Attributes:
        status: `completed`, `stopped` or `interrupted`.
    """

    status: str


class Callback:
    """An optional base class that lists the handlers. Any object with one of these methods is a callback.

    A handler returns nothing, a directive such as `Stop`, or a list of directives. A handler that is not overridden
    costs nothing.

    A callback may also have these members:

    - `state_dict()` and `load_state_dict(state)`, for plain data and tensors that each rank saves in checkpoints.
    - `parameter_state()` and `load_parameter_state(state)`, for tensors by parameter name, sharded as those are.
    - `averages_weights = True`, to have evaluation and export use `parameter_state()` as the weights.
    - `close()`, which is called when training ends, also by a failure.

    Attributes:
        listen_every: The events from `BatchReady` to `StepDone` come only at steps that are a multiple of this. At
            a step with such an event, the host waits for the device.
    """

    listen_every: int = 1

    def on_run_start(self, event: RunStart) -> Answer:
        """Called at each start, after any checkpoint has been restored."""

    def on_batch_ready(self, event: BatchReady) -> Answer:
        """Called before a microbatch's forward pass. Run no collective here."""

    def on_loss_computed(self, event: LossComputed) -> Answer:
        """Called before a microbatch's backward pass. Run no collective here."""

    def on_backward_done(self, event: BackwardDone) -> Answer:
        """Called after a microbatch's backward pass. Run no collective here."""

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> Answer:
        """Called when the gradients are reduced, before clipping."""

    def on_gradients_clipped(self, event: GradientsClipped) -> Answer:
        """Called after clipping."""

    def on_update_starting(self, event: UpdateStarting) -> Answer:
        """Called before the optimizer steps."""

    def on_step_done(self, event: StepDone) -> Answer:
        """Called after the update was applied or skipped."""

    def on_metrics_logged(self, event: MetricsLogged) -> Answer:
        """Called after each row of training metrics."""

    def on_evaluated(self, event: Evaluated) -> Answer:
        """Called after validation."""

    def on_checkpoint_saved(self, event: CheckpointSaved) -> Answer:
        """Called when a checkpoint is on the disk. What happens here is not in that checkpoint."""

    def on_run_end(self, event: RunEnd) -> None:
        """Called when this start ends, unless it fails."""


BEFORE_CLIPPING = (BatchReady, LossComputed, BackwardDone, GradientsUnscaled)
BEFORE_UPDATE = (GradientsClipped, UpdateStarting)
IN_A_STEP = (*BEFORE_CLIPPING, *BEFORE_UPDATE, StepDone)
HANDLERS: dict[str, type[Event]] = {
    "on" + re.sub("([A-Z])", r"_\1", kind.__name__).lower(): kind
    for kind in (RunStart, *IN_A_STEP, MetricsLogged, Evaluated, CheckpointSaved, RunEnd)
}
