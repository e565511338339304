"""Writing metrics: to metrics.jsonl, which is the authority, and to the trackers that copy it."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from framework.core.loss import Histogram
from framework.rundir.directory import MetricsFile
from framework.trackers import Tracker, Tracking


class MetricLogger:
    """Writes rows of metrics, and remembers the latest values. Only rank 0 opens it, so only that rank writes.

    Attributes:
        latest: The values of the last training row, the last evaluation, and the test set.
        logged_at: The step of the last training row.
    """

    def __init__(self, file: MetricsFile, trackers: Iterable[Tracker]):
        self.latest: dict[str, float] = {}
        self.logged_at = 0
        self._file = file
        self._trackers = trackers
        self._open_trackers: list[Tracker] = []
        self._is_open = False
        self._rows = 0  # A checkpoint records this, so that a resume can drop the rows that came after it.
        self._notes: dict[int, dict[str, Any]] = {}

    def open(self, tracking: Tracking) -> None:
        """Cut the file back to the restored checkpoint, if there is one, and start the trackers."""
        self._rows = self._file.open(keep=self._rows)
        self._is_open = True
        for tracker in self._trackers:
            tracker.open(tracking)
            self._open_trackers.append(tracker)

    def log_training(self, step: int, values: dict[str, float]) -> None:
        """Write a row of training metrics."""
        self.logged_at = step
        self.latest = values | {name: value for name, value in self.latest.items() if name.startswith("val/")}
        self._write(step, values)

    def log_scores(self, step: int, values: dict[str, float], *splits: str) -> None:
        """Write the metrics of an evaluation. In `latest`, they replace all earlier ones of these splits."""
        prefixes = tuple(f"{split}/" for split in splits)
        self.latest = {name: value for name, value in self.latest.items() if not name.startswith(prefixes)} | values
        self._write(step, values)

    def note(self, step: int, values: Mapping[str, Any]) -> None:
        """Take a callback's values. They wait for `write_notes`, because their step may yet fail."""
        self._notes.setdefault(step, {}).update(values)

    def write_notes(self) -> None:
        """Write the callbacks' values, as one row for each step."""
        notes, self._notes = self._notes, {}
        for step, values in notes.items():
            self._write(step, values)

    def discard_notes(self) -> None:
        """Forget the callbacks' values of a step that does not count."""
        self._notes = {}

    def _write(self, step: int, values: Mapping[str, Any]) -> None:
        if not self._is_open or not values:
            return
        histograms = {}
        numbers = {}
        for name, value in values.items():
            if isinstance(value, Histogram):
                histograms[name] = value
            else:
                numbers[name] = value if isinstance(value, int) else float(value)
        self._file.append(step, numbers)
        self._rows += 1
        for tracker in self._open_trackers:
            if histograms:
                tracker.histograms(step, histograms)
            tracker.write(step, numbers)

    def flush(self) -> None:
        """Write all that waits, because a checkpoint is about to record it as written."""
        self.write_notes()
        for tracker in self._open_trackers:
            tracker.flush()

    def close(self, status: str) -> None:
        """Close every tracker and the file, also if one of them raises."""
        trackers, self._open_trackers = self._open_trackers, []
        with ExitStack() as stack:
            stack.callback(self._file.close)
            for tracker in trackers:
                stack.callback(tracker.close, status)

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest, "logged_at": self.logged_at, "rows": self._rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest = state["latest"]
        self.logged_at = state["logged_at"]
        self._rows = state["rows"]
