"""The learning rates in use: base × schedule × live scale."""

import math
from typing import Any

import torch
from torch import Tensor

from framework.core.errors import require
from framework.core.objective import Objective
from framework.core.timeline import Timeline
from framework.optim.optimizers import Optimizers
from framework.optim.schedule import Curve, Schedule
from framework.optim.torch_schedule import SchedulerDriver, TorchSchedule

WINDOW = 1024  # the most steps between two reads of the device


class LearningRates:
    """The schedule follows updates applied, and only the device knows at once whether one was.

    So the coming rates of a phase schedule lie in a table on the device, and a counter there picks the
    row. The host's `clock` catches up when the steps are settled.
    """

    def __init__(
        self, schedule: Any, optimizers: Optimizers, timeline: Timeline, objective: Objective, device: torch.device
    ):
        if not isinstance(schedule, Schedule | TorchSchedule):
            schedule = TorchSchedule(schedule)
        self.schedule, self.groups, self.timeline, self.device = schedule, optimizers.groups, timeline, device
        self.by_epoch = schedule.step_on == "epoch"
        self.driven = (
            SchedulerDriver(schedule, optimizers.members, objective) if isinstance(schedule, TorchSchedule) else None
        )
        self.curve = Curve([], 1.0, "steps")
        self.clock = 0.0
        self.held = 0.0  # with step_on epoch, the clock when this epoch began
        self.pace = 1.0  # how far an update moves the clock; above 1 once the batch has grown
        self.scales = [1.0] * len(self.groups)
        dtype = torch.float32 if device.type == "cuda" else torch.float64
        self._row = torch.zeros(1, len(self.groups), dtype=dtype, device=device)
        self._cells = self._row[0].unbind()
        self._offset = torch.zeros(1, dtype=torch.int64, device=device)
        self._table, self._left = self._row, 0
        self.plan()

    def plan(self) -> None:
        """Lay the schedule over the run, whose length may have changed."""
        if self.driven:
            self.driven.replay(self._length())
        else:
            self.curve = self.schedule.plan(self.timeline)
        require(not self.by_epoch or self.curve.unit != "tokens", "A schedule in tokens cannot step by epoch.")
        self._tabled = bool(self.curve.segments) and self.curve.unit == "steps" and not self.by_epoch
        self.refresh()

    def _length(self) -> int | None:
        total, epoch_steps = self.timeline.total, self.timeline.epoch_steps
        if not self.by_epoch:
            return self.timeline.end if total.unit == "steps" else None
        if total.unit == "steps" and epoch_steps:
            return math.ceil(total.amount / epoch_steps)
        return self.timeline.end if total.unit == "epochs" else None

    @property
    def needs_host(self) -> bool:
        """Whether each step must be settled before the next."""
        if self.driven:
            return not self.by_epoch and not self.driven.on_plateau
        return self.curve.unit == "tokens"

    @property
    def exhausted(self) -> bool:
        """Whether the steps so far must be settled before the next, to fill the table again."""
        return self._tabled and self._left == 0

    def refresh(self) -> None:
        """Discard the table. All steps must be settled."""
        self._left = 0

    def _bases(self) -> list[float]:
        return [float(group.settings["lr"] or 0) * scale for group, scale in zip(self.groups, self.scales)]

    def now(self) -> list[float]:
        """The rates of the first update that is not yet settled."""
        multiplier = self.curve(self.held if self.by_epoch else self.clock)
        return [base * multiplier for base in self._bases()]

    def next(self) -> Any:
        """The rates for the coming update, as numbers or as tensors on the device."""
        if not self._tabled:
            return self.now()
        if self._left == 0:
            multipliers, clock = [], self.clock
            for _ in range(WINDOW):
                multipliers.append(self.curve(clock))
                clock += self.pace
            table = torch.tensor(multipliers, dtype=torch.float64)[:, None] * torch.tensor(
                self._bases(), dtype=torch.float64
            )
            self._table, self._left = table.to(self._row, non_blocking=True), WINDOW
            self._offset.zero_()
        self._left -= 1
        torch.index_select(self._table, 0, self._offset, out=self._row)
        return self._cells

    def count(self, applied: Tensor) -> None:
        if self._tabled:
            self._offset.add_(applied)

    def advance(self, weight: float) -> None:
        """An update turned out to be applied."""
        self.clock += weight if self.curve.unit == "tokens" else self.pace
        if self.driven and not self.by_epoch:
            while self.driven.steps + 1 <= self.clock:
                self.driven.advance()

    def end_epoch(self) -> None:
        """With step_on epoch. All steps must be settled."""
        self.held = self.held + 1 if self.curve.unit == "epochs" else self.clock
        if self.driven:
            self.driven.advance()

    def state_dict(self) -> dict[str, Any]:
        state = {"clock": self.clock, "held": self.held, "unit": self.curve.unit}
        return state | {"scores": self.driven.scores if self.driven else [], "batch_size": self.timeline.batch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In a run of epochs, a step at another batch size is another share of the run.
        in_epochs = self.timeline.total.counter == "data" and self.curve.unit == "steps"
        stretch = state["batch_size"] / self.timeline.batch_size if in_epochs else 1
        self.clock, self.held = state["clock"] * stretch, state["held"] * stretch
        if state["unit"] != self.curve.unit:
            self.clock = self.held = self.timeline.position(self.curve.unit)
        if self.driven:
            progress = self.timeline.progress
            self.driven.steps = (
                progress.epoch - int(progress.stage_start["epoch"]) if self.by_epoch else int(self.clock)
            )
            self.driven.scores = state["scores"]
        self.plan()
