"""Skipping outlying updates, and rolling back when the loss diverges all the same."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Collection
from typing import Any

from framework.checkpoint.store import steps_in
from framework.core.directives import Directive, RollBack, Save, Skip
from framework.core.errors import require, require_count, require_positive
from framework.core.events import GradientsUnscaled, LossComputed, RunStart, StepDone

log = logging.getLogger(__name__)
_LEAST_HISTORY = 10
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution
_LEAST_SPREAD = {"loss": 0.02, "gradient norm": 0.1}  # relative; in a smooth run, any ripple would stand out


class SpikeGuard:
    """An update is skipped if its loss or gradient norm lies `threshold` deviations above the last `window`.

    While all is well, a checkpoint is pinned every `save_every` steps. After `patience` steps in a row that are
    out of bounds, or just before non-finite ones would fail the run, it returns there. When `retries` returns
    have not helped, the data must have changed, and the new level is accepted.
    """

    def __init__(
        self, threshold: float = 6.0, window: int = 50, patience: int = 25, save_every: int = 100, retries: int = 3
    ):
        require_positive("spike_guard.threshold", threshold)
        require_count("spike_guard.window", window, _LEAST_HISTORY)
        require_count("spike_guard.patience", patience)
        require_count("spike_guard.save_every", save_every)
        require_count("spike_guard.retries", retries, 0)
        self.threshold, self.window, self.patience = threshold, window, patience
        self.save_every, self.retries = save_every, retries
        self._losses: list[tuple[Any, Any]] = []  # of this rank's microbatches
        self._start_afresh(0)

    def _start_afresh(self, stage: int) -> None:
        self.stage = stage
        self.history: dict[str, deque[float]] = {name: deque(maxlen=self.window) for name in _LEAST_SPREAD}
        self.good: int | None = None  # the pinned step
        self.ceiling = math.inf  # the lowest limit on the loss at any pin, which a slow climb cannot drag along
        self.streak = self.returns = 0

    def _limit(self, name: str) -> float:
        history = self.history[name]
        return upper_limit(history, self.threshold, _LEAST_SPREAD[name]) if len(history) >= _LEAST_HISTORY else math.inf

    def on_run_start(self, event: RunStart) -> None:
        require(not event.run.settings.step, "spike_guard follows one loss, so it cannot guard a step function.")
        if not event.step:
            self._start_afresh(0)
        if self.good not in steps_in(event.run.directory / "checkpoints"):  # as after resuming from an old one
            self.good = None

    def on_loss_computed(self, event: LossComputed) -> None:
        if event.microbatch == 0:
            self._losses = []
        if event.run.layout.reports_loss:
            self._losses.append((event.loss.total.detach(), event.loss.weight))

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> Skip | None:
        if event.run.progress.stage != self.stage:
            self._start_afresh(event.run.progress.stage)
        mine, self._losses = [(float(total), float(weight)) for total, weight in self._losses if weight], []
        parts = [part for theirs in event.run.world.all_gather_object(mine) for part in theirs]
        if not parts:
            return None
        loss = sum(total for total, _ in parts) / sum(weight for _, weight in parts)
        values = {"loss": loss, "gradient norm": event.grad_norm}
        limits = {name: self._limit(name) for name in values}
        outliers = [name for name, value in values.items() if value > limits[name]]
        self.streak = self.streak + 1 if outliers or not loss <= self.ceiling else 0
        if not all(map(math.isfinite, values.values())):
            return None  # the loop skips this update itself, and counts it towards max_non_finite
        if outliers:
            return Skip(", ".join(f"{name} {values[name]:.3g} is above {limits[name]:.3g}" for name in outliers))
        for name, value in values.items():
            self.history[name].append(value)
        return None

    def on_step_done(self, event: StepDone) -> Directive | None:
        about_to_fail = event.run.ledger.non_finite == max(event.run.settings.max_non_finite - 1, 1)
        if self.streak >= self.patience or about_to_fail:
            return self._recover(event)
        due = self.good is None or event.step - self.good >= self.save_every
        if due and event.applied and not self.streak and (limit := self._limit("loss")) < math.inf:
            self.good, self.ceiling, self.returns = event.step, min(self.ceiling, limit), 0
            return Save("the run is healthy", keep=True)
        return None

    def _recover(self, event: StepDone) -> RollBack | None:
        if self.good is None or self.returns >= self.retries:
            log.warning("At step %d, spike_guard accepts a loss of %.3g as the new level.", event.step, event.loss)
            self._start_afresh(self.stage)
            return None
        self.streak, self.returns = 0, self.returns + 1
        return RollBack("the run has diverged", self.good)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("stage", "history", "good", "ceiling", "streak", "returns")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.history = {name: deque(values, self.window) for name, values in self.history.items()}


def upper_limit(values: Collection[float], deviations: float, least_spread: float) -> float:
    """By median and median deviation, which outliers do not move. Positive values are skewed, so go by their logs."""
    positive = min(values) > 0
    points = [math.log(value) for value in values] if positive else values
    middle = statistics.median(points)
    spread = _DEVIATIONS_PER_MAD * statistics.median(abs(point - middle) for point in points)
    if positive:
        return math.exp(min(middle + deviations * max(spread, least_spread), 700))
    return middle + deviations * max(spread, least_spread * max(map(abs, values))) if any(values) else math.inf
