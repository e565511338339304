"""Learning-rate schedules: a `Schedule` of phases multiplies the base rates, and a torch scheduler sets them."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import partial
from typing import Any, Literal, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from framework.compat.pytorch import mark_as_stepped
from framework.core.errors import ConfigError, require, require_choice, require_positive, suggest
from framework.core.objective import Objective
from framework.core.timeline import WORK, Duration, Length, Timeline

# Each gives the value between `start` and `end`, when the share `done` of a phase has passed.
CURVES: dict[str, Callable[[float, float, float, float], float]] = {
    "linear": lambda start, end, done, power: start + (end - start) * done,
    "cosine": lambda start, end, done, power: end + (start - end) * (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda start, end, done, power: start * (end / start) ** done,
    "power": lambda start, end, done, power: start + (end - start) * done**power,
}

# The names under which schedulers take the length of a run. One that the user leaves out is filled in.
LENGTH_ARGUMENTS = ("T_max", "total_steps", "total_iters", "num_training_steps")


@dataclass(frozen=True)
class Phase:
    """One stretch of a `Schedule`. It needs either `duration` or `until`.

    Args:
        duration: How long it lasts, such as 100, "5%", "2epochs" or "1e9tokens". "rest" is what other phases leave.
        until: The point of the run at which it ends, in the same units.
        to: The multiplier at its end. By default, it holds the value that it starts with.
        curve: The shape of the way there.
        power: The exponent of the curve "power".
    """

    duration: Length | None = None
    until: Length | None = None
    to: float | None = None
    curve: Literal["linear", "cosine", "exponential", "power"] = "linear"
    power: float = 2.0

    @property
    def takes_rest(self) -> bool:
        """Whether the phase lasts for what the other phases leave of the run."""
        return str(self.duration).strip().lower() == "rest"


class Segment(NamedTuple):
    """A phase as it lies in one run: from the position `first` up to `stop`, it goes from `start` to `end`."""

    first: int
    stop: int
    start: float
    end: float
    phase: Phase


@dataclass(frozen=True)
class Curve:
    """A schedule laid over one run. Called with a position, counted in `unit`, it returns the multiplier there."""

    segments: list[Segment]
    final: float  # the multiplier after the last segment
    unit: str

    def __call__(self, position: float) -> float:
        for first, stop, start, end, phase in self.segments:
            if position < stop:
                return CURVES[phase.curve](start, end, (position - first) / (stop - first), phase.power)
        return self.final


@dataclass
class Schedule:
    """A multiplier of the learning rate that goes through phases, and then holds its last value.

    Args:
        start: The multiplier at the first update.
        phases: The phases in order, by name. Each is a `Phase` or a mapping of its arguments; None leaves one out.
        step_on: Whether the multiplier moves after each update, or only after each epoch.

    Example:
        Schedule(0.01).then(100, to=1).then("rest", to=0, curve="cosine")
    """

    start: float = 1.0
    phases: Mapping[str, Phase | Mapping[str, Any] | None] = field(default_factory=dict)
    step_on: Literal["step", "epoch"] = "step"

    def __post_init__(self) -> None:
        require_choice("scheduler.step_on", self.step_on, ["step", "epoch"])
        _require_multiplier("scheduler.start", self.start)
        given = self.phases or {}
        require(isinstance(given, Mapping), "scheduler.phases must be a mapping of named phases.")
        self.named = {name: _checked_phase(name, phase) for name, phase in given.items() if phase is not None}
        require(sum(phase.takes_rest for phase in self.named.values()) < 2, "Only one phase can last for the rest.")
        start = self.start
        for name, phase in self.named.items():
            end = start if phase.to is None else phase.to
            require(
                phase.curve != "exponential" or (start > 0 and end > 0),
                f"scheduler.phases.{name} is exponential, so it cannot begin or end at 0.",
            )
            start = end

    def then(self, duration: Length | None = None, **phase: Any) -> "Schedule":
        """Return a copy with one more phase. The arguments are those of `Phase`."""
        return replace(self, phases={**self.named, f"phase{len(self.named) + 1}": Phase(duration, **phase)})

    def plan(self, timeline: Timeline) -> Curve:
        """Lay the phases over a run, and refuse those that do not fit it."""
        unit, amounts = self._in_common_unit(timeline)
        segments = []
        begins = Fraction(0)  # Positions stay exact, so that rounding does not add up over phases.
        start = self.start
        for place, (name, phase) in enumerate(self.named.items()):
            if phase.takes_rest:
                later = list(self.named)[place + 1 :]
                require(all(self.named[each].until is None for each in later), "Phases after the rest need a duration.")
                ends = timeline.total.amount - sum(amounts[each] for each in later)
            elif phase.duration is None:
                ends = amounts[name]
            else:
                ends = begins + amounts[name]
            segment = Segment(math.ceil(begins), math.ceil(ends), start, start if phase.to is None else phase.to, phase)
            key = f"scheduler.phases.{name}"
            require(
                segment.stop >= segment.first,
                f"{key} would end at {segment.stop} {unit}, before it begins at {segment.first}.",
            )
            require(
                unit != timeline.total.unit or segment.stop <= timeline.end,
                f"{key} ends at {segment.stop} {unit}, but the run has only {timeline.end}.",
            )
            segments.append(segment)
            begins = ends
            start = segment.end
        return Curve(segments, start, unit)

    def _in_common_unit(self, timeline: Timeline) -> tuple[str, dict[str, Fraction]]:
        """Return the unit that all phases convert to, and in it the `duration` or `until` of each but the rest."""
        amounts = {}
        units = set()
        for name, phase in self.named.items():
            if phase.takes_rest:
                units.add(timeline.total.unit)
                continue
            length = phase.until if phase.duration is None else phase.duration
            span = timeline.span(Duration.parse(length or 0, zero=True))
            amounts[name] = span.amount
            units.add(span.unit)
        require(
            len(units) < 2,
            f"The schedule's phases mix {' and '.join(sorted(units))}, which cannot be converted into each other "
            f"here. The run, and so % and rest, is measured in {timeline.total.unit}.",
        )
        unit = next(iter(units), timeline.total.unit)
        require(
            unit != "epochs" or self.step_on == "epoch" or not self.named,
            "The schedule needs the number of steps in an epoch, but data.train is a stream of unknown length. "
            "Give the duration in steps, give the stream a __len__, or set scheduler.step_on=epoch.",
        )
        return unit, amounts


def _require_multiplier(key: str, value: object) -> None:
    require(isinstance(value, int | float) and 0 <= value < math.inf, f"{key} must be 0 or more, not {value!r}.")


def _checked_phase(name: str, phase: Phase | Mapping[str, Any]) -> Phase:
    key = f"scheduler.phases.{name}"
    if not isinstance(phase, Phase):
        require(isinstance(phase, Mapping), f"{key} must be a mapping, such as {{duration: 100, to: 1.0}}.")
        known = [each.name for each in fields(Phase)]
        for setting in phase:
            if setting not in known:
                raise ConfigError(f"{key}.{setting} is not a setting of a phase. {suggest(setting, known)}")
        phase = Phase(**phase)
    require((phase.duration is None) != (phase.until is None), f"{key} needs either a duration or an until.")
    if phase.until is not None:
        Duration.parse(phase.until, f"{key}.until", WORK, zero=True)
    if phase.duration is not None and not phase.takes_rest:
        Duration.parse(phase.duration, f"{key}.duration", WORK, zero=True)
    require_choice(f"{key}.curve", phase.curve, CURVES)
    require_positive(f"{key}.power", phase.power)
    if phase.to is not None:
        _require_multiplier(f"{key}.to", phase.to)
    return phase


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
        observed = self.scores
        self.scores = []
        for score in observed:
            self.observe(score)

    def advance(self) -> None:
        self.steps += 1
        self._step_to(self.steps)

    def observe(self, score: float) -> None:
        """Show a plateau scheduler the objective's latest value. Any other scheduler ignores it."""
        if self.on_plateau:
            self.scores = [*self.scores, score]
            for scheduler in self._schedulers:
                scheduler.step(score)

    def _step_to(self, step: int) -> None:
        if self.on_plateau:
            return
        for scheduler in self._schedulers:
            # Past its end, OneCycleLR raises an error, and CosineAnnealingLR climbs again.
            end = min(getattr(scheduler, "total_steps", math.inf) - 1, getattr(scheduler, "T_max", math.inf))
            if step <= end:
                scheduler.step()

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
