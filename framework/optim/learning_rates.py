"""The learning rate of each group at each update: its base rate × the schedule × the live `lr_scale`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from framework.core.errors import require
from framework.core.objective import Objective
from framework.core.timeline import Timeline
from framework.optim.optimizers import Optimizers
from framework.optim.schedule import Curve, Schedule, SchedulerDriver, TorchSchedule

TABLE_ROWS = 1024

Scheduler = Schedule | TorchSchedule | LRScheduler | Callable[..., LRScheduler]


class ScheduleClock(Protocol):
    """Keeps the position in the schedule, which only applied updates move."""

    @property
    def schedule_clock(self) -> float:
        """The position, in steps or in tokens. Reading it waits for the device."""

    def set_schedule_clock(self, position: float) -> None: ...


class LearningRates:
    """Gives each update its learning rates, under a phase schedule or a torch scheduler.

    A skipped update does not advance the schedule, and only the device knows at once whether one was skipped. So
    that the host need not wait to find out, the coming rates of a schedule in steps lie in a table on the device,
    and a counter there picks the row. Other schedules read the clock whenever they need it.
    """

    def __init__(
        self,
        schedule: Scheduler,
        optimizers: Optimizers,
        timeline: Timeline,
        clock: ScheduleClock,
        objective: Objective,
        device: torch.device,
    ):
        self.schedule = schedule if isinstance(schedule, Schedule | TorchSchedule) else TorchSchedule(schedule)
        self.driver: SchedulerDriver | None = None  # steps a torch scheduler, which writes the groups' base rates
        if isinstance(self.schedule, TorchSchedule):
            self.driver = SchedulerDriver(self.schedule, optimizers.members, objective)
        self.scales = [1.0] * len(optimizers.groups)  # each group's live `lr_scale`
        self.pace = 1.0  # how many steps of the schedule one update takes; above 1 once the batch has grown
        self.current: Sequence[Any] = (0,) * len(optimizers.groups)  # this step's rates, as numbers or on the device
        self._groups = optimizers.groups
        self._timeline = timeline
        self._clock = clock
        self._by_epoch = self.schedule.step_on == "epoch"
        self._epoch_position = 0.0  # With step_on=epoch, the schedule stays here for the whole epoch.
        self._curve = Curve([], 1.0, "steps")
        self._table = _DeviceTable(len(self._groups), device)
        self.plan()

    def plan(self) -> None:
        """Lay the schedule over the stage, whose length may have changed."""
        if self.driver:
            self.driver.replay(self._scheduler_steps())
        elif isinstance(self.schedule, Schedule):
            self._curve = self.schedule.plan(self._timeline)
        require(not self._by_epoch or self._curve.unit != "tokens", "A schedule in tokens cannot step by epoch.")
        self._uses_table = bool(self._curve.segments) and self._curve.unit == "steps" and not self._by_epoch
        self._table.discard()

    def _scheduler_steps(self) -> int | None:
        """How often a torch scheduler will be stepped in this stage, if that is known."""
        timeline = self._timeline
        if not self._by_epoch:
            return timeline.end if timeline.total.unit == "steps" else None
        if timeline.total.unit == "steps" and timeline.epoch_steps:
            return math.ceil(timeline.total.amount / timeline.epoch_steps)
        return timeline.end if timeline.total.unit == "epochs" else None

    def set_scales(self, scales: list[float], pace: float) -> None:
        """Change `scales` and `pace` from the next update on."""
        self.scales = scales
        self.pace = pace
        self._table.discard()

    def begin_step(self) -> None:
        """Work out `current` for the coming step."""
        if self._uses_table:
            if self._table.rows_left == 0:
                self._table.fill(self._coming_multipliers(), self._base_rates())
            self.current = self._table.next()
            return
        multiplier = self._curve.final
        if self._curve.segments:
            multiplier = self._curve(self._epoch_position if self._by_epoch else self._clock.schedule_clock)
        self.current = [base * multiplier for base in self._base_rates()]

    def _base_rates(self) -> list[float]:
        return [
            float(group.optimizer.param_groups[group.index]["lr"] or 0) * scale
            for group, scale in zip(self._groups, self.scales)
        ]

    def _coming_multipliers(self) -> list[float]:
        multipliers = []
        position = self._clock.schedule_clock
        for _ in range(TABLE_ROWS):
            multipliers.append(self._curve(position))
            position += self.pace
        return multipliers

    @property
    def last(self) -> tuple[float, ...]:
        """`current` as numbers. Reading it may wait for the device."""
        return tuple(self._table.row_on_host() if self.current is self._table.cells else self.current)

    def advance_if(self, applied: Tensor) -> float | None:
        """Advance if this update was applied. Return what the clock then gains, or None if that is the loss weight."""
        self._table.advance_if(applied)
        return None if self._curve.unit == "tokens" else self.pace

    def end_step(self, ends_epoch: bool) -> None:
        """Step a torch scheduler, or a schedule that moves once an epoch."""
        if self._by_epoch:
            if ends_epoch:
                self._end_epoch()
        elif self.driver and not self.driver.on_plateau:
            while self.driver.steps + 1 <= self._clock.schedule_clock:
                self.driver.advance()

    def _end_epoch(self) -> None:
        if self._curve.unit == "epochs":
            self._epoch_position += 1
        else:
            self._epoch_position = self._clock.schedule_clock
        if self.driver:
            self.driver.advance()

    def state_dict(self) -> dict[str, Any]:
        return {
            "clock": self._clock.schedule_clock,
            "held": self._epoch_position,
            "unit": self._curve.unit,
            "scores": self.driver.scores if self.driver else [],
            "batch_size": self._timeline.batch_size,
            "last": self.last,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # In a stage whose length is in epochs, a step at another batch size is another share of the stage.
        in_epochs = self._timeline.total.counter == "data" and self._curve.unit == "steps"
        stretch = state["batch_size"] / self._timeline.batch_size if in_epochs else 1
        position = state["clock"] * stretch
        self._epoch_position = state["held"] * stretch
        if state["unit"] != self._curve.unit:
            position = self._epoch_position = self._timeline.position(self._curve.unit)
        self._clock.set_schedule_clock(position)
        if self.driver:
            self.driver.steps = int(self._timeline.position("epochs") if self._by_epoch else position)
            self.driver.scores = state["scores"]
        self.current = state["last"]
        self.plan()


class _DeviceTable:
    """Learning rates on the device, with a row for each coming update and a column for each group."""

    def __init__(self, groups: int, device: torch.device):
        dtype = torch.float32 if device.type == "cuda" else torch.float64  # what the fused kernels take
        self.rows_left = 0
        self._row = torch.zeros(1, groups, dtype=dtype, device=device)
        self.cells = self._row[0].unbind()
        self._index = torch.zeros(1, dtype=torch.int64, device=device)
        self._applied: Tensor | None = None

    def fill(self, multipliers: list[float], base_rates: list[float]) -> None:
        columns = torch.tensor(base_rates, dtype=torch.float64)
        self._on_host = torch.tensor(multipliers, dtype=torch.float64)[:, None] * columns
        self._on_device = self._on_host.to(self._row, non_blocking=True)
        self.rows_left = len(multipliers)
        self._index.zero_()
        self._applied = None

    def discard(self) -> None:
        self.rows_left = 0

    def advance_if(self, applied: Tensor) -> None:
        # The index moves only in `next`, so that `row_on_host` can still tell which row was used.
        self._applied = applied

    def next(self) -> Sequence[Tensor]:
        if self._applied is not None:
            self._index.add_(self._applied)
            self._applied = None
        self.rows_left -= 1
        torch.index_select(self._on_device, 0, self._index, out=self._row)
        return self.cells

    def row_on_host(self) -> list[float]:
        return self._on_host[int(self._index)].tolist()
