"""Lengths of training, such as `1.5epochs` or `30min`; how far a stage has come; and when its intervals are due."""

from __future__ import annotations

import math
import re
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any, Protocol

from framework.core.directives import Actions
from framework.core.errors import ConfigError, require

WORK = ("steps", "epochs", "%", "tokens")  # the units that do not depend on the speed of the machine
ANY = (*WORK, "seconds")

# The limits on digits keep a text such as 1e999999999 from filling the memory as a Fraction.
_SYNTAX = re.compile(r"(?P<number>(\d{1,30}(\.\d{0,30})?|\.\d{1,30})(e[+-]?\d{1,2})?)\s*(?P<unit>[a-z%]*)", re.ASCII)
_UNIT_AND_FACTOR = {
    **dict.fromkeys(["", "step", "steps"], ("steps", 1)),
    **dict.fromkeys(["epoch", "epochs"], ("epochs", 1)),
    "%": ("%", 1),
    **dict.fromkeys(["token", "tokens"], ("tokens", 1)),
    **dict.fromkeys(["s", "sec", "second", "seconds"], ("seconds", 1)),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], ("seconds", 60)),
    **dict.fromkeys(["h", "hour", "hours"], ("seconds", 3600)),
    **dict.fromkeys(["d", "day", "days"], ("seconds", 86400)),
}


@dataclass(frozen=True)
class Duration:
    """An amount of one of the units in `ANY`."""

    amount: Fraction
    unit: str

    @classmethod
    def parse(
        cls, value: Length, key: str = "duration", units: tuple[str, ...] = ANY, *, zero: bool = False
    ) -> Duration:
        """Read the value of the setting `key`. Refuse one in none of its `units`, and 0 unless `zero` allows it."""
        duration = value if isinstance(value, Duration) else _read_duration(value, key)
        if duration.unit not in units:
            given = "clock time" if duration.unit == "seconds" else duration.unit
            allowed = ", ".join("clock time (30min)" if unit == "seconds" else unit for unit in units)
            raise ConfigError(f"{key}={value} cannot be in {given}. It takes {allowed}.")
        if duration.unit == "steps" and duration.amount.denominator != 1:
            raise ConfigError(f"{key}={value} is not a whole number of steps. For a share, write 5%.")
        if duration.amount == 0 and not zero:
            raise ConfigError(f"{key} must be more than 0.")
        return duration

    def __str__(self) -> str:
        amount = self.amount.numerator if self.amount.denominator == 1 else float(self.amount)
        if self.unit == "%":
            return f"{amount}%"
        unit = self.unit.removesuffix("s") if amount == 1 else self.unit
        return f"{amount} {unit}"


Length = Duration | str | int | float  # anything that `Duration.parse` reads


def _read_duration(value: object, key: str) -> Duration:
    words = str(value).lower().replace("_", "").split()
    match = _SYNTAX.fullmatch(" ".join(words))
    if not match or match["unit"] not in _UNIT_AND_FACTOR:
        raise ConfigError(f"{key}={value} is not a duration. Write 2000 (steps), 1.5epochs, 5%, 2e9tokens or 30min.")
    unit, factor = _UNIT_AND_FACTOR[match["unit"]]
    return Duration(Fraction(match["number"]) * factor, unit)


class StepCounts(Protocol):
    """The work that a run has done."""

    step: int

    @property
    def tokens(self) -> float: ...  # the sum of the steps' loss weights


class DataPosition(Protocol):
    """Where a run stands in its training data."""

    epoch: int  # the passes completed
    cursor: int  # the examples consumed in the current pass


@dataclass
class Position:
    """A point in a run. It serves as both `StepCounts` and `DataPosition`."""

    step: int = 0
    tokens: float = 0
    epoch: int = 0
    cursor: int = 0


@dataclass(frozen=True)
class Span:
    """An amount of one of the timeline's counters: `steps`, `data`, `tokens` or `epochs`.

    `data` counts batches of the configured size, so it equals `steps` until the batch size is changed. A length in
    epochs becomes `data` where the dataset's length is known. `epochs` serves streams, whose length is not.
    """

    amount: Fraction
    counter: str

    @property
    def unit(self) -> str:
        """The counter as users know it."""
        return "steps" if self.counter == "data" else self.counter


class Timeline:
    """Measures one stage of a run, which starts where `counts` and `data` stand now.

    Without those two, the timeline stays at the start, which is enough to plan a schedule.
    """

    def __init__(
        self,
        duration: Length,
        epoch_steps: int | None,
        batch_size: int,
        counts: StepCounts | None = None,
        data: DataPosition | None = None,
    ):
        self.epoch_steps = epoch_steps
        self.batch_size = batch_size
        self._counts = counts or Position()
        self._data = data or Position()
        self._start = Position(self._counts.step, self._counts.tokens, self._data.epoch, self._data.cursor)
        # `fraction` may read the device. Another thread, such as the progress bar's, reads this copy instead.
        self.last_fraction = 0.0
        self.set_duration(duration)

    def set_duration(self, duration: Length) -> None:
        """Give the stage another length. A part of a step is rounded up."""
        self.duration = Duration.parse(duration, "duration", ("steps", "epochs", "tokens"))
        span = self.span(self.duration)
        if span.counter == "epochs" and span.amount.denominator != 1:
            raise ConfigError(f"duration={duration} needs the length of the stream. Give it a __len__.")
        self.end = math.ceil(span.amount)
        self.total = Span(Fraction(self.end), span.counter)

    def span(self, duration: Duration) -> Span:
        """Convert a duration, which may be in percent or in epochs, to an amount of one counter."""
        if duration.unit == "%":
            return Span(self.total.amount * duration.amount / 100, self.total.counter)
        if duration.unit == "epochs" and self.epoch_steps is not None:
            return Span(duration.amount * self.epoch_steps, "data")
        return Span(duration.amount, duration.unit)

    def position(self, counter: str) -> float:
        """How far a counter has moved since the stage began."""
        if counter == "steps":
            return self._counts.step - self._start.step
        if counter == "tokens":
            return self._counts.tokens - self._start.tokens
        if counter == "epochs":
            return self._data.epoch - self._start.epoch
        return self._batches_at(self._data) - self._batches_at(self._start)

    def _batches_at(self, place: DataPosition) -> float:
        steps = self.epoch_steps or 0
        # A stream may outlast its own __len__. Only its real end completes the epoch.
        return place.epoch * steps + min(place.cursor / self.batch_size, steps - 1)

    @property
    def fraction(self) -> float:
        """The share of the stage that is done, from 0 to 1."""
        self.last_fraction = min(1.0, self.position(self.total.counter) / self.end)
        return self.last_fraction

    @property
    def finished(self) -> bool:
        """Whether the stage has reached its length."""
        return self.fraction == 1

    def state_dict(self) -> dict[str, Any]:
        return {"start": asdict(self._start)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = Position(**state["start"])


class Interval:
    """Comes due each time that a counter passes a multiple of `every`.

    With None it never does, and neither with clock time, on which ranks would disagree. The next multiple follows
    from the timeline, so there is no state to save.
    """

    def __init__(self, every: Length | None, timeline: Timeline):
        self.timeline = timeline
        self.counter = "steps"
        self.length = 1
        self._next = math.inf
        if every is not None and clock_seconds(every) is None:
            span = timeline.span(Duration.parse(every))
            self.counter = span.counter
            self.length = math.ceil(span.amount)
            self.restart()

    def is_due(self) -> bool:
        """Whether a multiple has been passed since the last restart."""
        return self.timeline.position(self.counter) >= self._next

    def restart(self) -> None:
        """Wait for the next multiple."""
        self._next = (self.timeline.position(self.counter) // self.length + 1) * self.length


class Intervals:
    """The intervals at which a stage logs, evaluates and saves."""

    def __init__(self, timeline: Timeline, *, log: Length | None, evaluate: Length | None, save: Length | None):
        self._timeline = timeline
        self._lengths = (log, evaluate, save)
        self._total: Span | None = None
        self.follow_duration()

    def follow_duration(self) -> None:
        """Work the intervals out again if the stage's length has changed, because they may be shares of it."""
        if self._total != self._timeline.total:
            self._total = self._timeline.total
            self._log, self._evaluate, self._save = (Interval(every, self._timeline) for every in self._lengths)

    def any_due(self) -> bool:
        """Whether an interval is due, or the stage has reached its end."""
        return self._log.is_due() or self._evaluate.is_due() or self._save.is_due() or self._timeline.finished

    def take_due(self) -> Actions:
        """Say what is due, and restart those intervals."""
        due = Actions(log=self._log.is_due(), evaluate=self._evaluate.is_due(), save=self._save.is_due())
        for interval in (self._log, self._evaluate, self._save):
            if interval.is_due():
                interval.restart()
        return due


def clock_seconds(length: Length | None) -> float | None:
    """The seconds in a length of clock time, such as `10min`. For any other length, None."""
    if length is None:
        return None
    duration = Duration.parse(length)
    return float(duration.amount) if duration.unit == "seconds" else None


def require_repeatable_evaluation(evaluate_every: Length | None, user: str) -> None:
    """Refuse evaluation by the clock on behalf of `user`, whose decisions a resumed run must repeat."""
    by_clock = clock_seconds(evaluate_every) is not None
    require(not by_clock, f"With {user}, evaluation affects the weights, so it cannot go by the clock.")
