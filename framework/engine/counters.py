"""The counts of a run: steps, updates, skips and tokens, with the totals of the training metrics."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from framework.core.errors import RunError
from framework.core.tensors import read_numbers
from framework.distributed.world import World
from framework.metrics.totals import Reading, Totals, to_host

log = logging.getLogger(__name__)
_NON_FINITE = "non-finite gradient"
_ZERO_WEIGHT = "zero weight"
_MOST_UNREAD = 1024  # updates whose numbers may wait on the device
_LOSS_SCALE_HALVINGS = 40  # skips at the start of a run in which the loss scale may find its level
_MOST_IDLE_STEPS = 1000  # steps of zero weight after which a run that has never updated fails
_MOST_WARNINGS = 20  # After these, only the skips whose count is a power of two get a warning.


@dataclass(slots=True)
class UnreadUpdate:
    """An update whose numbers are still on the device."""

    step: int
    first: bool  # Whether it is the step's first update. A step function may make several.
    grad_norm: Tensor
    weight: Tensor | float  # over all ranks
    readings: list[Reading]  # this rank's loss and metrics
    skip_reason: str | None  # given by a callback
    clock_gain: float | None  # what the schedule's clock gains if the update was applied; None for `weight`


@dataclass(frozen=True)
class StepSummary:
    """What the first update of a step did."""

    reason: str | None = None  # why it was skipped
    grad_norm: float = math.nan
    weight: float = 0  # over all ranks
    total: float = 0  # this rank's part of the summed loss


class Counters:
    """Counts what the run has done.

    Only the device knows at once whether an update was applied, and asking it after every step would stall a GPU.
    So updates wait in a list, and each property reads that list before it answers. No count is ever stale, and the
    host waits only when someone asks. Reading raises `RunError` if it shows that the run cannot go on.

    Args:
        max_non_finite: The non-finite gradients in a row at which the run fails.
        loss_scaled: Whether a loss scale is in use, which finds its level by overflowing.
        reports_loss: Whether this rank's losses count. Of ranks that share their examples, only one's do.

    Attributes:
        step: The steps completed, skipped ones included.
        examples: The examples in those steps, over all ranks.
        seconds: The time that this start has spent on fetching data, on evaluating and on saving.
    """

    def __init__(self, max_non_finite: int, *, loss_scaled: bool = False, reports_loss: bool = True):
        self.step = 0
        self.examples = 0
        self.seconds = {"data": 0.0, "evaluating": 0.0, "saving": 0.0}
        self._max_non_finite = max_non_finite
        self._loss_scaled = loss_scaled
        self._reports_loss = reports_loss
        self._unread: list[UnreadUpdate] = []
        self._updates = 0
        self._skipped = 0
        self._tokens: float = 0
        self._non_finite = 0
        self._schedule_clock = 0.0
        self._last_step = StepSummary()
        self._totals = Totals()

    def count_update(self, update: UnreadUpdate) -> None:
        """Note an update, without waiting for the device."""
        self._unread.append(update)

    def count_step(self, examples: int, fetch_seconds: float) -> None:
        """Note that a step is complete."""
        self.step += 1
        self.examples += examples
        self.seconds["data"] += fetch_seconds
        if len(self._unread) >= _MOST_UNREAD:
            self.sync()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Add the time that the block takes to `seconds`."""
        began = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - began

    @property
    def updates(self) -> int:
        """The updates that were applied."""
        self.sync()
        return self._updates

    @property
    def skipped(self) -> int:
        """The updates that were skipped."""
        self.sync()
        return self._skipped

    @property
    def tokens(self) -> float:
        """The sum of the steps' loss weights."""
        self.sync()
        return self._tokens

    @property
    def non_finite(self) -> int:
        """The non-finite gradients since the last applied update."""
        self.sync()
        return self._non_finite

    @property
    def schedule_clock(self) -> float:
        """How far applied updates have moved this stage's learning-rate schedule."""
        self.sync()
        return self._schedule_clock

    @property
    def last_step(self) -> StepSummary:
        """What the most recent step did."""
        self.sync()
        return self._last_step

    def set_schedule_clock(self, position: float) -> None:
        """Move the schedule's clock, for a new stage or a resume."""
        self.sync()
        self._schedule_clock = position

    def forgive_non_finite(self) -> None:
        """Start the count towards `max_non_finite` again, after a roll-back."""
        self.sync()
        self._non_finite = 0

    def take_training_metrics(self, world: World) -> dict[str, float]:
        """The `train/` metrics of the updates applied since the last call, over all ranks. This is collective."""
        self.sync()
        return self._totals.reduce(world).values("train")

    def give_up_waiting(self) -> None:
        """After a failure, count what can be read at once. A GPU may be waiting for a rank that is gone."""
        self._unread = [update for update in self._unread if update.grad_norm.is_cpu]
        with suppress(RunError):
            self.sync()

    def sync(self) -> None:
        """Read the waiting updates from the device, all at once, and count them."""
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        numbers = read_numbers([value for update in unread for value in (update.grad_norm, update.weight)])
        all_readings = to_host([update.readings for update in unread])
        for update, norm, weight, readings in zip(unread, numbers[::2], numbers[1::2], all_readings):
            reason = _skip_reason(update, norm, weight)
            if update.first and update.step == unread[-1].step:
                self._last_step = StepSummary(reason, norm, weight, self._loss_total(readings))
            if update.first and math.isfinite(weight):
                self._tokens += weight
            if reason:
                self._count_skip(update.step, reason)
                continue
            self._updates += 1
            self._non_finite = 0
            self._schedule_clock += weight if update.clock_gain is None else update.clock_gain
            if self._reports_loss:
                self._totals.add(readings)

    def _loss_total(self, readings: list[Reading]) -> float:
        """Each microbatch's readings begin with its loss. At zero weight, that may be 0 / 0."""
        if not self._reports_loss:
            return 0
        return sum(each.value for each in readings if each.name == readings[0].name and each.weight)

    def _count_skip(self, step: int, reason: str) -> None:
        self._skipped += 1
        if self._skipped <= _MOST_WARNINGS or self._skipped.bit_count() == 1:
            halved = " The loss scale was halved." if reason == _NON_FINITE and self._loss_scaled else ""
            log.warning("Step %d was skipped: %s.%s (%d so far)", step, reason, halved, self._skipped)
        finding_scale = self._loss_scaled and not self._updates and self._skipped <= _LOSS_SCALE_HALVINGS
        if reason == _NON_FINITE and not finding_scale:
            self._non_finite += 1
            if self._non_finite >= self._max_non_finite:
                raise RunError(f"The gradient was not finite in {self._non_finite} steps in a row, up to step {step}.")
        if reason == _ZERO_WEIGHT and not self._updates and self._skipped >= _MOST_IDLE_STEPS:
            raise RunError(f"The first {_MOST_IDLE_STEPS} steps all had zero weight. Is every label masked?")

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "updates": self.updates,
            "skipped": self.skipped,
            "examples": self.examples,
            "tokens": self.tokens,
            "non_finite": self.non_finite,
            **asdict(self.last_step),
            "per_rank": self._totals.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.examples = state["examples"]
        self._updates = state["updates"]
        self._skipped = state["skipped"]
        self._tokens = state["tokens"]
        self._non_finite = state["non_finite"]
        self._last_step = StepSummary(state["reason"], state["grad_norm"], state["weight"], state["total"])
        self._totals = Totals()
        self._totals.absorb(state["per_rank"])


def _skip_reason(update: UnreadUpdate, grad_norm: float, weight: float) -> str | None:
    """Why the device skipped an update, or None if it applied it."""
    if weight < 0 or weight == math.inf:
        raise RunError(
            f"The weights of step {update.step} add up to {weight}. Loss.weight must be a count or the like."
        )
    if update.skip_reason:
        return update.skip_reason
    if weight == 0:
        return _ZERO_WEIGHT
    return None if math.isfinite(grad_norm) else _NON_FINITE
