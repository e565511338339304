"""Learning-rate schedules made of phases."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from typing import Any, Literal

from framework.core.duration import WORK, Duration, Length
from framework.core.errors import ConfigError, nearest, require, require_choice, require_positive
from framework.core.timeline import Timeline

CURVES: dict[str, Callable[[float, float, float, float], float]] = {
    "linear": lambda a, b, p, power: a + (b - a) * p,
    "cosine": lambda a, b, p, power: b + (a - b) * (1 + math.cos(math.pi * p)) / 2,
    "exponential": lambda a, b, p, power: a * (b / a) ** p,
    "power": lambda a, b, p, power: a + (b - a) * p**power,
}


@dataclass(frozen=True)
class Phase:
    """Lasts for `duration`, which may be `rest`, or `until` a point. Without `to`, it holds its value."""

    duration: Length | None = None
    until: Length | None = None
    to: float | None = None
    curve: Literal["linear", "cosine", "exponential", "power"] = "linear"
    power: float = 2.0

    @property
    def takes_rest(self) -> bool:
        return str(self.duration).strip().lower() == "rest"


@dataclass
class Schedule:
    """A multiplier of the learning rate. In Python: `Schedule(0.01).then(100, to=1).then("rest", to=0)`."""

    start: float = 1.0
    phases: Mapping[str, Phase | Mapping[str, Any] | None] = field(default_factory=dict)
    step_on: Literal["step", "epoch"] = "step"

    def __post_init__(self) -> None:
        require_choice("scheduler.step_on", self.step_on, ["step", "epoch"])
        _require_multiplier("scheduler.start", self.start)
        require(isinstance(self.phases or {}, Mapping), "scheduler.phases must be a mapping of named phases.")
        self.named = {name: _phase(name, phase) for name, phase in (self.phases or {}).items() if phase is not None}
        require(sum(phase.takes_rest for phase in self.named.values()) < 2, "Only one phase can last for the rest.")
        value = self.start
        for name, phase in self.named.items():
            target = value if phase.to is None else phase.to
            require(
                phase.curve != "exponential" or (value > 0 and target > 0),
                f"scheduler.phases.{name} is exponential, so it cannot begin or end at 0.",
            )
            value = target

    def then(self, duration: Length | None = None, **phase: Any) -> "Schedule":
        """A copy with one more phase."""
        return replace(self, phases={**self.named, f"phase{len(self.named) + 1}": Phase(duration, **phase)})

    def plan(self, timeline: Timeline) -> "Curve":
        total = timeline.total
        lengths: dict[str, Fraction] = {}
        units = set()
        for name, phase in self.named.items():
            if phase.takes_rest:
                units.add(total.unit)
            else:
                given = phase.until if phase.duration is None else phase.duration
                span = timeline.span(Duration.parse(given or 0, zero=True))
                lengths[name] = span.amount
                units.add(span.unit)
        unit = next(iter(units), total.unit)
        require(
            len(units) < 2,
            f"The schedule's phases mix {' and '.join(sorted(units))}, which cannot be converted into each other "
            f"here. The run, and so % and rest, is measured in {total.unit}.",
        )
        require(
            unit != "epochs" or self.step_on == "epoch" or not self.named,
            "The schedule needs the number of steps in an epoch, but data.train is a stream of unknown length. "
            "Give the duration in steps, give the stream a __len__, or set scheduler.step_on=epoch.",
        )
        segments, begin, value = [], Fraction(0), self.start
        for place, (name, phase) in enumerate(self.named.items()):
            if phase.takes_rest:
                later = list(self.named.items())[place + 1 :]
                require(all(each.until is None for _, each in later), "Phases after the rest need a duration.")
                end = total.amount - sum(lengths[other] for other, _ in later)
            else:
                end = lengths[name] + (0 if phase.duration is None else begin)
            key, first, last = f"scheduler.phases.{name}", math.ceil(begin), math.ceil(end)
            require(last >= first, f"{key} would end at {last} {unit}, before it begins at {first}.")
            require(
                unit != total.unit or last <= timeline.end,
                f"{key} ends at {last} {unit}, but the run has only {timeline.end}.",
            )
            target = value if phase.to is None else phase.to
            segments.append((first, last, value, target, phase))
            begin, value = end, target
        return Curve(segments, value, unit)


@dataclass(frozen=True)
class Curve:
    """A schedule laid over one run: the multiplier at each position."""

    segments: list[tuple[int, int, float, float, Phase]]
    final: float
    unit: str

    def __call__(self, position: float) -> float:
        for first, last, begin, target, phase in self.segments:
            if position < last:
                return CURVES[phase.curve](begin, target, (position - first) / (last - first), phase.power)
        return self.final


def _require_multiplier(key: str, value: object) -> None:
    require(isinstance(value, int | float) and 0 <= value < math.inf, f"{key} must be 0 or more, not {value!r}.")


def _phase(name: str, given: Phase | Mapping[str, Any]) -> Phase:
    key, known = f"scheduler.phases.{name}", [each.name for each in fields(Phase)]
    if not isinstance(given, Phase):
        require(isinstance(given, Mapping), f"{key} must be a mapping, such as {{duration: 100, to: 1.0}}.")
        for setting in given:
            if setting not in known:
                raise ConfigError(f"{key}.{setting} is not a setting of a phase. {nearest(setting, known)}")
        given = Phase(**given)
    require((given.duration is None) != (given.until is None), f"{key} needs either a duration or an until.")
    for setting, value in (("duration", given.duration), ("until", given.until)):
        if value is not None and not given.takes_rest:
            Duration.parse(value, f"{key}.{setting}", WORK, zero=True)
    require_choice(f"{key}.curve", given.curve, CURVES)
    require_positive(f"{key}.power", given.power)
    if given.to is not None:
        _require_multiplier(f"{key}.to", given.to)
    return given
