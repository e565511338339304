"""metrics.csv, with one row for each step."""

import csv
from collections.abc import Iterable, Mapping
from typing import Any

from framework.core.files import escape_formula, writing
from framework.trackers.tracker import Tracker, Tracking


class CSV(Tracker):
    def open(self, run: Tracking) -> None:
        self.run, self.path = run, run.directory / "metrics.csv"
        self._file: Any = None
        self._rebuild()

    def _rebuild(self) -> None:
        """Write the file anew from metrics.jsonl. That is needed after a resume, and for a new column."""
        self.columns = list({"step": None} | {key: None for row in self.run.history() for key in row})
        self._row: dict[str, Any] = {}
        with writing(self.path):
            if self._file:
                self._file.close()
            self._file = self.path.open("w", encoding="utf-8", newline="")
            self._writer = csv.writer(self._file)
            self._writer.writerow(map(escape_formula, self.columns))
            self._add(self.run.history())

    def _add(self, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            if self._row and self._row["step"] != row["step"]:
                self._emit()
            self._row |= row

    def _emit(self) -> None:
        self._writer.writerow([self._row.get(column) for column in self.columns])
        self._row = {}

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if not values.keys() <= set(self.columns):
            self._rebuild()
            return
        with writing(self.path):
            self._add([{"step": step, **values}])
            self._file.flush()

    def close(self, status: str) -> None:
        with writing(self.path), self._file:
            if self._row:
                self._emit()
