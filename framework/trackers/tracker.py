"""The base class of trackers, and what a tracker is told about its run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.core.loss import Histogram
from framework.rundir.directory import RunDir


@dataclass(frozen=True)
class Tracking:
    """What a tracker is told about the run, each time that the run starts or resumes.

    Attributes:
        directory: The run's directory, in which a tracker may keep files of its own.
        step: The step that the run goes on from, which is 0 for a new run. An earlier start may have logged steps
            beyond it before it was killed, and those are logged again.
        hyperparameters: The run's config, by dotted key. It is empty for a run that was started from Python.
        group: The name of the run's sweep, if it is a job of one.
    """

    directory: Path
    step: int
    hyperparameters: Mapping[str, Any]
    group: str | None

    def history(self) -> Iterator[dict[str, Any]]:
        """Yield the rows that metrics.jsonl has so far, each with its `step`. A value that was not finite is None."""
        return RunDir(self.directory).metrics.rows()


class Tracker:
    """The base class of trackers. Each method does nothing, so override only those that you need.

    A tracker runs on rank 0 alone, and gets each row after it has been written to metrics.jsonl.

    Example:
        class Printer(Tracker):
            def write(self, step, values):
                print(step, values)

        Runner(model, task, data, trackers=[Printer()])
    """

    def open(self, run: Tracking) -> None:
        """Get ready. This is called before any other method, each time that the run starts or resumes."""

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Take one row of metrics. A step may have several rows, such as one of training and one of validation."""

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        """Take the histograms of a row, if it has any. The `write` of the same row follows."""

    def flush(self) -> None:
        """Pass on any buffered rows. This is called before each checkpoint, whose rows a resume does not repeat."""

    def close(self, status: str) -> None:
        """Finish. `status` is `completed`, `stopped`, `interrupted` or `failed`."""
