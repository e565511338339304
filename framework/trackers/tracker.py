"""What a tracker is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.core.loss import Histogram
from framework.rundir.directory import RunDir


@dataclass(frozen=True)
class Tracking:
    directory: Path
    step: int  # where this start goes on from
    hyperparameters: Mapping[str, Any]  # flat, by dotted key
    group: str | None  # the sweep's name

    def history(self) -> Iterator[dict[str, Any]]:
        """The rows logged up to `step`."""
        return RunDir(self.directory).metrics.rows()


class Tracker:
    """A user's tracker overrides what it needs."""

    def open(self, run: Tracking) -> None:
        pass

    def write(self, step: int, values: Mapping[str, float]) -> None:
        pass

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        """Comes just before the `write` of the same row."""

    def flush(self) -> None:
        """A checkpoint is about to vouch for all that was written."""

    def close(self, status: str) -> None:
        pass
