"""The tracker that writes metrics.csv."""

import csv
from collections.abc import Mapping
from typing import Any

from framework.core.files import escape_formula, writing
from framework.trackers.tracker import Tracker, Tracking


class CSV(Tracker):
    """Writes metrics.csv in the run's directory, with a row for each logged step and a column for each metric.

    A step's row appears once a later step is logged, or the run ends. Histograms are left out.
    """

    def open(self, run: Tracking) -> None:
        self._run = run
        self._path = run.directory / "metrics.csv"
        with writing(self._path):
            self._file = self._path.open("w", encoding="utf-8", newline="")
            self._writer = csv.writer(self._file)
            self._rewrite()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        with writing(self._path):
            if values.keys() <= set(self._columns):
                self._merge({"step": step, **values})
            else:
                self._rewrite()  # The history already has this row.
            self._file.flush()

    def close(self, status: str) -> None:
        with writing(self._path), self._file:
            self._write_pending()

    def _rewrite(self) -> None:
        """Write the whole file from the run's history, as is needed after a resume and for a new column."""
        self._columns = list({"step": None} | {name: None for row in self._run.history() for name in row})
        self._pending: dict[str, Any] = {}  # the latest step's values, to which further rows may add
        self._file.seek(0)
        self._file.truncate()
        self._writer.writerow(map(escape_formula, self._columns))
        for row in self._run.history():
            self._merge(row)

    def _merge(self, row: Mapping[str, Any]) -> None:
        if row["step"] != self._pending.get("step"):
            self._write_pending()
        self._pending |= row

    def _write_pending(self) -> None:
        if self._pending:
            self._writer.writerow([self._pending.get(column) for column in self._columns])
            self._pending = {}
