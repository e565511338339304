"""What became of each update. The numbers wait on the device, and are read many steps at a time."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from framework.core.errors import RunError
from framework.core.tensors import read_numbers
from framework.metrics.readings import to_host
from framework.metrics.totals import Totals
from framework.optim.learning_rates import WINDOW

if TYPE_CHECKING:
    from framework.engine.run import Run

log = logging.getLogger(__name__)
NON_FINITE = "non-finite gradient"
_DESCENT = 40  # halvings in which the loss scale may find its level
_IDLE = 1000  # steps of zero weight after which a run that has never learnt anything fails
_WARNINGS = 20


@dataclass(slots=True)
class Pending:
    step: int
    norm: Any
    weight: Any  # over all ranks
    readings: list[Any]
    skip: str | None  # a directive's reason
    first: bool  # of its step
    advances: bool


@dataclass
class Outcome:
    """Of the latest settled step."""

    reason: str | None = None
    grad_norm: float = math.nan
    weight: float = 0
    total: float = 0  # this rank's
    rates: tuple[float, ...] = (0,)


class Ledger:
    def __init__(self, run: Run):
        self.run = run
        self.totals = Totals()  # of the updates applied since the last row
        self.outcome = Outcome()
        self.non_finite = 0  # in a row
        self._pending: list[Pending] = []

    def add(self, pending: Pending) -> None:
        self._pending.append(pending)

    @property
    def full(self) -> bool:
        return len(self._pending) >= WINDOW

    def settle(self) -> None:
        """Bring the counters, the metrics and the schedule's clock up to date."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        run, progress = self.run, self.run.progress
        numbers = iter(read_numbers([value for each in pending for value in (each.norm, each.weight)]))
        for each, readings in zip(pending, to_host([each.readings for each in pending])):
            norm, weight = next(numbers), next(numbers)
            if weight < 0 or weight == math.inf:
                raise RunError(
                    f"The weights of step {each.step} add up to {weight}. Loss.weight must be a count or the like."
                )
            reason = each.skip or ("zero weight" if weight == 0 else None if math.isfinite(norm) else NON_FINITE)
            if each.first and each.step == pending[-1].step:
                total = sum(one.value for one in readings if one.name == readings[0].name and one.weight)
                self.outcome = Outcome(
                    reason, norm, weight, total if run.layout.reports_loss else 0, tuple(run.rates.now())
                )
            if each.first and math.isfinite(weight):
                progress.tokens += weight
            if reason:
                self._skipped(each.step, reason)
                continue
            progress.updates, self.non_finite = progress.updates + 1, 0
            if run.layout.reports_loss:
                self.totals.add(readings)
            if each.advances:
                run.rates.advance(weight)

    def _skipped(self, step: int, reason: str) -> None:
        run, progress = self.run, self.run.progress
        progress.skipped += 1
        if progress.skipped <= _WARNINGS or progress.skipped.bit_count() == 1:
            lowered = " The loss scale was halved." * (reason == NON_FINITE and run.loss_scale is not None)
            log.warning("Step %d was skipped: %s.%s (%d so far)", step, reason, lowered, progress.skipped)
        descending = run.loss_scale is not None and not progress.updates and progress.skipped <= _DESCENT
        if reason == NON_FINITE and not descending:
            self.non_finite += 1
            if self.non_finite >= run.settings.max_non_finite:
                raise RunError(f"The gradient was not finite in {self.non_finite} steps in a row, up to step {step}.")
        if not progress.updates and progress.skipped >= _IDLE and reason == "zero weight":
            raise RunError(f"The first {_IDLE} steps all had zero weight. Is every label masked?")
