"""How far a run has come, how far it goes, and what is due."""

import math
import time
from dataclasses import dataclass, field
from fractions import Fraction

from framework.core.duration import Duration, Length
from framework.core.errors import ConfigError


@dataclass(slots=True)
class Progress:
    step: int = 0  # batches consumed
    updates: int = 0
    skipped: int = 0
    examples: int = 0
    tokens: float = 0  # summed loss weight
    epoch: int = 0  # passes completed over the current data
    cursor: int = 0  # examples consumed in this pass
    stage: int = 0
    stage_start: dict[str, float] = field(default_factory=lambda: {"step": 0, "tokens": 0, "epoch": 0, "cursor": 0})


@dataclass(frozen=True)
class Span:
    """An amount of one of the timeline's counters.

    `steps` counts batches. `data` counts batches of the configured size, so it equals `steps` until the
    batch size is changed. `epochs` serves streams, whose length is unknown.
    """

    amount: Fraction
    counter: str

    @property
    def unit(self) -> str:
        return "steps" if self.counter == "data" else self.counter


class Timeline:
    """Measures one stage of a run."""

    def __init__(self, progress: Progress, duration: Length, epoch_steps: int | None, batch_size: int):
        self.progress, self.epoch_steps, self.batch_size = progress, epoch_steps, batch_size
        self.began = time.monotonic()
        self.set_duration(duration)

    def set_duration(self, duration: Length) -> None:
        span = self.span(Duration.parse(duration, "duration", ("steps", "epochs", "tokens")))
        if span.counter == "epochs" and span.amount.denominator != 1:
            raise ConfigError(f"duration={duration} needs the length of the stream. Give it a __len__.")
        self.end = math.ceil(span.amount)
        self.total = Span(Fraction(self.end), span.counter)

    def span(self, duration: Duration) -> Span:
        if duration.unit == "%":
            return Span(self.total.amount * duration.amount / 100, self.total.counter)
        if duration.unit == "epochs" and self.epoch_steps is not None:
            return Span(duration.amount * self.epoch_steps, "data")
        return Span(duration.amount, duration.unit)

    def position(self, counter: str) -> float:
        now, start = self.progress, self.progress.stage_start
        if counter == "steps":
            return now.step - start["step"]
        if counter == "data":
            return self._batches(now.epoch, now.cursor) - self._batches(start["epoch"], start["cursor"])
        if counter == "tokens":
            return now.tokens - start["tokens"]
        if counter == "epochs":
            return now.epoch - start["epoch"]
        return time.monotonic() - self.began

    def _batches(self, epoch: float, cursor: float) -> float:
        steps = self.epoch_steps or 0
        # A stream may outlast its own __len__. Only its real end completes the epoch.
        return epoch * steps + min(cursor / self.batch_size, steps - 1)

    @property
    def finished(self) -> bool:
        return self.position(self.total.counter) >= self.end

    @property
    def fraction(self) -> float:
        return min(1.0, self.position(self.total.counter) / self.end)


class Interval:
    """Comes due each time a counter passes a multiple of its length. It holds no state worth saving."""

    def __init__(self, every: Length | None, timeline: Timeline):
        self.timeline, self.counter, self.length, self.next = timeline, "steps", 1.0, math.inf
        if every is not None:
            span = timeline.span(Duration.parse(every))
            self.counter = span.counter
            self.length = float(span.amount if self.counter == "seconds" else math.ceil(span.amount))
            self.restart()

    def due(self) -> bool:
        return self.timeline.position(self.counter) >= self.next

    def restart(self) -> None:
        now = self.timeline.position(self.counter)
        passed = now if self.counter == "seconds" else now // self.length * self.length
        self.next = passed + self.length
