"""Reading and writing metrics.jsonl, which has one JSON object a line, each with its `step`."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from framework.core.errors import DamagedFileError
from framework.core.files import read_json_lines, to_json, writing
from framework.core.schema import COUNT

_TAIL_BYTES = 2**14


class MetricsFile:
    """The only reader and writer of a run's metrics.jsonl."""

    def __init__(self, path: Path):
        self.path = path
        self._file: FileIO | None = None

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows in the order in which they were logged. A last line that a kill tore is left out."""
        for number, (_, row) in enumerate(read_json_lines(self.path), 1):
            if type(row.get("step")) is not int or row["step"] not in COUNT:
                raise DamagedFileError(f"{self.path}, line {number}, has no step.")
            yield row

    def recent_values(self) -> dict[str, Any]:
        """The latest value of each name in the last rows. Only the end of the file is read, however long it is."""
        values: dict[str, Any] = {}
        with suppress(OSError, ValueError), self.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TAIL_BYTES))
            for line in file:
                if line.startswith(b'{"step"') and line.endswith(b"\n"):  # The first and last may be partial.
                    values.update(json.loads(line))
        return values

    def open(self, keep: int) -> int:
        """Cut the file back to its first `keep` rows, to append to it. Returns how many rows it then has."""
        lengths = [len(line) for line, _ in itertools.islice(read_json_lines(self.path), keep)]
        with writing(self.path):
            self._file = self.path.open("ab", buffering=0)
            self._file.truncate(sum(lengths))
        return len(lengths)

    def append(self, step: int, values: Mapping[str, float]) -> None:
        """Write one row, without buffering."""
        assert self._file is not None
        line = memoryview((to_json({"step": step, **values}) + "\n").encode())
        with writing(self.path):
            while line:  # A disk that fills up takes a part, and refuses only the rest.
                line = line[self._file.write(line) :]

    def close(self) -> None:
        """Close the file, if `open` was called."""
        if self._file:
            self._file.close()
