"""Running any of torch's learning-rate schedulers. They set the groups' base rates; the live scale applies on top."""

import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from framework.compat.torch_ops import mark_as_stepped
from framework.core.errors import ConfigError, require, require_choice
from framework.core.objective import Objective

# The names under which schedulers take the length of a run. One that the user leaves out is filled in.
LENGTH_ARGUMENTS = ("T_max", "total_steps", "total_iters", "num_training_steps")


@dataclass
class TorchSchedule:
    """A torch scheduler, and when to step it. `ReduceLROnPlateau` is instead stepped after each evaluation.

    Args:
        scheduler: A function from an optimizer to a scheduler, such as `partial(StepLR, step_size=10)`. An argument
            for the run's length, such as `T_max`, may be left out. With a finished optimizer, a finished scheduler.
        step_on: Whether to step it after each update, or after each epoch.
    """

    scheduler: Callable[..., Any] | LRScheduler
    step_on: Literal["step", "epoch"] = "step"

    def __post_init__(self) -> None:
        require_choice("scheduler.step_on", self.step_on, ["step", "epoch"])


class SchedulerDriver:
    """Steps one scheduler for each optimizer. Call `replay` before anything else.

    A scheduler's state is never stored. `steps` and `scores` are, and are replayed on new schedulers, so that a run
    which continues with another rate or length follows the new schedule.
    """

    def __init__(self, schedule: TorchSchedule, optimizers: list[Optimizer], objective: Objective):
        self.steps = 0
        self.scores: list[float] = []  # what a plateau scheduler has observed
        self._given = schedule.scheduler
        self._optimizers = optimizers
        self._objective = objective
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._initial_settings = [
            {key: copy.copy(value) for key, value in group.items() if key != "params"} for group in self._groups
        ]
        self._initial_state = copy.deepcopy(self._given.state_dict()) if isinstance(self._given, LRScheduler) else {}
        self._schedulers: list[Any] = []

    @property
    def on_plateau(self) -> bool:
        """Whether the scheduler follows the objective, and not the number of steps."""
        return isinstance(self._schedulers[0], ReduceLROnPlateau)

    def replay(self, length: int | None) -> None:
        """Start afresh for a run of `length` scheduler steps, if that is known, and catch up with the run."""
        for group, initial in zip(self._groups, self._initial_settings):
            group.pop("initial_lr", None)
            group.update(initial)
        if isinstance(self._given, LRScheduler):
            require(self._optimizers == [self._given.optimizer], "The scheduler belongs to another optimizer.")
            self._given.load_state_dict(copy.deepcopy(self._initial_state))
            self._schedulers = [self._given]
        else:
            self._schedulers = [self._construct(self._given, optimizer, length) for optimizer in self._optimizers]
        for optimizer in self._optimizers:
            mark_as_stepped(optimizer)
        for step in range(1, self.steps + 1):
            self._step_to(step)
        if not self.on_plateau:
            self.scores = []
        for score in self.scores:
            self._step_on_score(score)

    def advance(self) -> None:
        """Take one scheduler step."""
        self.steps += 1
        self._step_to(self.steps)

    def observe(self, score: float) -> None:
        """Show a plateau scheduler the objective's latest value. Any other scheduler ignores it."""
        if self.on_plateau:
            self.scores = [*self.scores, score]
            self._step_on_score(score)

    def _step_to(self, step: int) -> None:
        if self.on_plateau:
            return
        for scheduler in self._schedulers:
            # Past its end, OneCycleLR raises an error, and CosineAnnealingLR climbs again.
            end = min(getattr(scheduler, "total_steps", math.inf) - 1, getattr(scheduler, "T_max", math.inf))
            if step <= end:
                scheduler.step()

    def _step_on_score(self, score: float) -> None:
        for scheduler in self._schedulers:
            scheduler.step(score)

    def _construct(self, factory: Callable[..., Any], optimizer: Optimizer, length: int | None) -> Any:
        given = set(factory.keywords) if isinstance(factory, partial) else set()
        missing = set(inspect.signature(factory).parameters) - given
        arguments: dict[str, Any] = {}
        if "epochs" not in given:  # OneCycleLR also takes its length as `epochs` and `steps_per_epoch`.
            for name in missing.intersection(LENGTH_ARGUMENTS):
                require(length, f"The number of steps is not known beforehand, so set scheduler.{name}.")
                arguments[name] = length
        if getattr(factory, "func", factory) is ReduceLROnPlateau and "mode" not in given:
            arguments["mode"] = self._objective.direction
        try:
            return factory(optimizer, **arguments)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"scheduler: {error}") from error
