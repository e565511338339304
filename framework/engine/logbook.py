"""metrics.jsonl, which is the authority, and the trackers that follow it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from framework.core.events import MetricsLogged
from framework.core.files import read_lines, to_json, writing
from framework.core.loss import Histogram
from framework.engine.settings import by_name
from framework.metrics.totals import Totals
from framework.trackers import Tracker, Tracking

if TYPE_CHECKING:
    from framework.engine.run import Run


class Logbook:
    def __init__(self, run: Run):
        self.run, self.path = run, run.directory / "metrics.jsonl"
        self.rows = 0  # a checkpoint records this, so that a resume can drop the later ones
        self.show: Callable[[Mapping[str, float]], None] = lambda values: None
        self._file: Any = None
        self._trackers: list[Tracker] = []
        self._notes: dict[int, dict[str, Any]] = {}
        self._reducing: tuple[int, dict[str, float], Callable[[], Totals]] | None = None

    def open(self) -> None:
        """On the leader."""
        record = self.run.settings.invocation
        lengths = [len(line) for line, _ in itertools.islice(read_lines(self.path), self.rows)]
        self.rows = len(lengths)
        with writing(self.path):
            self._file = self.path.open("ab", buffering=0)
            self._file.truncate(sum(lengths))
        tracking = Tracking(self.run.directory, self.run.progress.step, record.hyperparameters, record.group)
        for tracker in by_name(self.run.settings.trackers).values():
            tracker.open(tracking)
            self._trackers.append(tracker)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        if self._file is None or not values:
            return
        histograms = {key: value for key, value in values.items() if isinstance(value, Histogram)}
        numbers = {
            key: value if isinstance(value, int) else float(value)
            for key, value in values.items()
            if key not in histograms
        }
        line = memoryview((to_json({"step": step, **numbers}) + "\n").encode())
        with writing(self.path):
            while line:  # a disk that fills up takes a part, and refuses only the rest
                line = line[self._file.write(line) :]
        self.rows += 1
        for tracker in self._trackers:
            if histograms:
                tracker.histograms(step, histograms)
            tracker.write(step, numbers)

    def note(self, step: int, values: Mapping[str, Any]) -> None:
        """A callback's values. They wait until the step is sure to count."""
        self._notes.setdefault(step, {}).update(values)

    def write_notes(self) -> None:
        for step, values in self.take_notes().items():
            self.write(step, values)

    def take_notes(self) -> dict[int, dict[str, Any]]:
        notes, self._notes = self._notes, {}
        return notes

    def start_row(self) -> None:
        """Begin the reduction for a row of training metrics. The next step runs while it travels."""
        run, progress = self.run, self.run.progress
        self.finish_row()
        run.ledger.settle()
        outcome = run.ledger.outcome
        facts = {"lr": outcome.rates[0], "grad_norm": outcome.grad_norm}
        if len(set(outcome.rates)) > 1:
            facts |= {f"lr/{group.name}": rate for group, rate in zip(run.optimizers.groups, outcome.rates)}
        length = run.feed.source.length
        facts["epoch"] = progress.epoch + progress.cursor / length if length else progress.epoch
        if run.loss_scale:
            facts["loss_scale"] = float(run.loss_scale.value)
        if progress.skipped:
            facts["skipped"] = progress.skipped
        reduced = run.ledger.totals.reduce(run.world)
        self._reducing = (progress.step, facts, lambda: reduced)
        run.logged_at = progress.step
        if run.world.size == 1 or run.listeners.wants(MetricsLogged):
            self.finish_row()

    def finish_row(self) -> None:
        if self._reducing is None:
            return
        (step, facts, reduced), self._reducing = self._reducing, None
        run, values = self.run, reduced().values("train") | facts
        run.latest = values | {key: value for key, value in run.latest.items() if key.startswith("val/")}
        self.write(step, values)
        self.show(values)
        run.listeners.emit(MetricsLogged, metrics=values)

    def flush(self) -> None:
        self.finish_row()
        self.write_notes()
        for tracker in self._trackers:
            tracker.flush()

    def close(self, status: str) -> None:
        trackers, self._trackers = self._trackers, []
        with ExitStack() as stack:
            if self._file:
                stack.callback(self._file.close)
            for tracker in trackers:
                stack.callback(tracker.close, status)
