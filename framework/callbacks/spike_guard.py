"""Skipping outlying updates, and rolling back when the loss diverges all the same."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from framework import Callback, GradientsUnscaled, LossComputed, RollBack, RunStart, Save, Skip, StepDone
from framework.core.errors import require, require_count, require_positive

log = logging.getLogger(__name__)
_LEAST_HISTORY = 10
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution
# These are relative. Without them, any ripple in a smooth run would stand out.
_LEAST_SPREAD = {"loss": 0.02, "gradient norm": 0.1}


@dataclass(eq=False)
class SpikeGuard(Callback):
    """Skips updates whose loss or gradient norm is an outlier, and rolls back if the run diverges all the same.

    Args:
        threshold: An update is skipped if it lies this many robust deviations above the recent ones.
        window: How many recent updates those are.
        patience: The bad steps in a row after which the run returns to a checkpoint that was pinned while all was
            well. It also returns just before non-finite gradients would fail it.
        save_every: The steps between two pinned checkpoints.
        retries: The returns after which the data is taken to have changed, and the new level is accepted.
    """

    threshold: float = 6.0
    window: int = 50
    patience: int = 25
    save_every: int = 100
    retries: int = 3

    def __post_init__(self) -> None:
        require_positive("spike_guard.threshold", self.threshold)
        require_count("spike_guard.window", self.window, _LEAST_HISTORY)
        require_count("spike_guard.patience", self.patience)
        require_count("spike_guard.save_every", self.save_every)
        require_count("spike_guard.retries", self.retries, 0)
        self._losses: list[tuple[Tensor, Tensor | float]] = []  # the total and weight of this rank's microbatches
        self._start_afresh(0)

    def _start_afresh(self, stage: int) -> None:
        self.stage = stage
        self.history: dict[str, deque[float]] = {name: deque(maxlen=self.window) for name in _LEAST_SPREAD}
        self.good: int | None = None  # the pinned step
        self.ceiling = math.inf  # the lowest limit on the loss at any pin, which a slow climb cannot drag along
        self.streak = 0  # bad steps in a row
        self.returns = 0  # roll-backs since the last pin

    def _limit(self, name: str) -> float:
        history = self.history[name]
        return upper_limit(history, self.threshold, _LEAST_SPREAD[name]) if len(history) >= _LEAST_HISTORY else math.inf

    def on_run_start(self, event: RunStart) -> None:
        require(not event.run.has_step_function, "spike_guard follows one loss, so it cannot guard a step function.")
        if not event.resumed:
            self._start_afresh(0)
        if self.good not in event.run.checkpoint_steps:  # That happens after resuming from an old checkpoint.
            self.good = None

    def on_loss_computed(self, event: LossComputed) -> None:
        if event.microbatch == 0:
            self._losses = []
        if event.run.reports_loss:
            self._losses.append((event.loss.total.detach(), event.loss.weight))

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> Skip | None:
        if event.run.progress.stage != self.stage:
            self._start_afresh(event.run.progress.stage)
        mine = [(float(total), float(weight)) for total, weight in self._losses if weight]
        self._losses = []
        losses = [loss for theirs in event.run.world.all_gather_object(mine) for loss in theirs]
        if not losses:
            return None
        loss = sum(total for total, _ in losses) / sum(weight for _, weight in losses)
        values = {"loss": loss, "gradient norm": event.grad_norm}
        limits = {name: self._limit(name) for name in values}
        outliers = [name for name, value in values.items() if value > limits[name]]
        healthy = not outliers and loss <= self.ceiling  # A NaN is below no ceiling.
        self.streak = 0 if healthy else self.streak + 1
        if not all(map(math.isfinite, values.values())):
            return None  # The loop skips this update itself, and counts it towards max_non_finite.
        if outliers:
            return Skip(", ".join(f"{name} {values[name]:.3g} is above {limits[name]:.3g}" for name in outliers))
        for name, value in values.items():
            self.history[name].append(value)
        return None

    def on_step_done(self, event: StepDone) -> Save | RollBack | None:
        about_to_fail = event.run.progress.non_finite == max(event.run.max_non_finite - 1, 1)
        if self.streak >= self.patience or about_to_fail:
            return self._recover(event)
        due = self.good is None or event.step - self.good >= self.save_every
        if due and event.applied and not self.streak and (limit := self._limit("loss")) < math.inf:
            self.good = event.step
            self.ceiling = min(self.ceiling, limit)
            self.returns = 0
            return Save("the run is healthy", keep=True)
        return None

    def _recover(self, event: StepDone) -> RollBack | None:
        if self.good is None or self.returns >= self.retries:
            log.warning("At step %d, spike_guard accepts a loss of %.3g as the new level.", event.step, event.loss)
            self._start_afresh(self.stage)
            return None
        self.streak = 0
        self.returns += 1
        return RollBack("the run has diverged", self.good)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("stage", "history", "good", "ceiling", "streak", "returns")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.history = {name: deque(values, self.window) for name, values in self.history.items()}


def upper_limit(values: Collection[float], deviations: float, least_spread: float) -> float:
    """The level that lies so many deviations above these values, by their median and their median deviation.

    Outliers move neither of those. Positive values are skewed, so they are judged by their logarithms.
    """
    positive = min(values) > 0
    points = [math.log(value) for value in values] if positive else values
    middle = statistics.median(points)
    spread = _DEVIATIONS_PER_MAD * statistics.median(abs(point - middle) for point in points)
    if positive:
        return math.exp(min(middle + deviations * max(spread, least_spread), 700))  # exp overflows a little above that.
    if not any(values):
        return math.inf
    return middle + deviations * max(spread, least_spread * max(map(abs, values)))
