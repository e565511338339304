"""Any of torch's schedulers. It sets the groups' base rates; the live scale is applied on top."""

import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from framework.core.errors import ConfigError, require, require_choice
from framework.core.objective import Objective

LENGTH_ARGUMENTS = ("T_max", "total_steps", "total_iters", "num_training_steps")


@dataclass
class TorchSchedule:
    """`scheduler` makes a torch scheduler from an optimizer, or is one already."""

    scheduler: Callable[..., Any] | LRScheduler
    step_on: Literal["step", "epoch"] = "step"

    def __post_init__(self) -> None:
        require_choice("scheduler.step_on", self.step_on, ["step", "epoch"])


class SchedulerDriver:
    """Running torch schedulers. Their state is never stored, but replayed, so a new rate or length applies."""

    def __init__(self, schedule: TorchSchedule, optimizers: list[Optimizer], objective: Objective):
        self.given, self.optimizers, self.objective = schedule.scheduler, optimizers, objective
        self.steps = 0
        self.scores: list[float] = []  # what a plateau scheduler has seen
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._fresh = [
            {key: copy.copy(value) for key, value in group.items() if key != "params"} for group in self._groups
        ]
        self._state = copy.deepcopy(self.given.state_dict()) if isinstance(self.given, LRScheduler) else {}
        self._schedulers: list[Any] = []

    @property
    def on_plateau(self) -> bool:
        return isinstance(self._schedulers[0], ReduceLROnPlateau)

    def replay(self, length: int | None) -> None:
        """Start afresh for a run of `length` steps of the scheduler, and catch up."""
        for group, fresh in zip(self._groups, self._fresh):
            group.pop("initial_lr", None)
            group.update(fresh)
        if isinstance(self.given, LRScheduler):
            require(self.optimizers == [self.given.optimizer], "The scheduler belongs to another optimizer.")
            self.given.load_state_dict(copy.deepcopy(self._state))
            self._schedulers = [self.given]
        else:
            self._schedulers = [self._construct(self.given, optimizer, length) for optimizer in self.optimizers]
        for optimizer in self.optimizers:
            optimizer._opt_called = True  # type: ignore[attr-defined]  # the fused path never calls step()
        steps, scores, self.steps, self.scores = self.steps, self.scores, 0, []
        for _ in range(steps):
            self.advance()
        for score in scores:
            self.observe(score)

    def _construct(self, factory: Callable[..., Any], optimizer: Optimizer, length: int | None) -> Any:
        parameters = inspect.signature(factory).parameters
        given = set(factory.keywords if isinstance(factory, partial) else ())
        extra: dict[str, Any] = {}
        for name in set(LENGTH_ARGUMENTS) & set(parameters) - given:
            if "epochs" not in given:
                require(length, f"The number of steps is not known beforehand, so set scheduler.{name}.")
                extra[name] = length
        if getattr(factory, "func", factory) is ReduceLROnPlateau and "mode" not in given:
            extra["mode"] = self.objective.direction
        try:
            return factory(optimizer, **extra)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"scheduler: {error}") from error

    def advance(self) -> None:
        self.steps += 1
        for scheduler in self._schedulers:
            end = min(getattr(scheduler, "total_steps", math.inf) - 1, getattr(scheduler, "T_max", math.inf))
            if not self.on_plateau and self.steps <= end:
                scheduler.step()

    def observe(self, score: float) -> None:
        if self.on_plateau:
            self.scores.append(score)
            for scheduler in self._schedulers:
                scheduler.step(score)
