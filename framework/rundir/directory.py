"""The directory of a run or a sweep: every path in it, its lock, its metrics, and how the run ended."""

import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from io import FileIO
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from framework.core.errors import ConfigError, DamagedFileError, RunError, require
from framework.core.files import COUNT, is_number, read_json_lines, to_json, writing
from framework.rundir.result import Result, read_result, write_result

_CHECKPOINT_NAME = re.compile(r"step-(\d+)")
_LOCK_WAIT = 2  # seconds for the processes of a killed start to release the lock
_TAIL_BYTES = 2**14


class _Directory:
    """What the directories of runs and of sweeps have in common: a lock, and a report."""

    def __init__(self, path: Path):
        self.path = path
        self.lock_file = path / ".lock"
        self.report = path / "report.html"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the directory if need be, and keep other processes from working in it."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.lock_file)
            try:
                lock.acquire(timeout=_LOCK_WAIT)
            except Timeout:
                raise ConfigError(f"{self.path} is in use by a run that is still going.") from None
        try:
            yield
        finally:
            lock.release()

    def is_live(self) -> bool:
        """Whether some process holds the lock."""
        if not self.lock_file.exists():
            return False
        try:
            with FileLock(self.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # The directory can only be read.
            return False

    def remove_if_unused(self) -> None:
        """Remove the directory if it holds nothing but the lock file."""
        if self.path.is_dir() and all(path == self.lock_file for path in self.path.iterdir()):
            self.lock_file.unlink(missing_ok=True)
            self.path.rmdir()


class SweepDir(_Directory):
    """The paths in a sweep's directory. Each job has a `RunDir` beside them."""

    def __init__(self, path: Path):
        super().__init__(path)
        self.sweep_file = path / "sweep.json"
        self.summary = path / "summary.csv"
        self.code = path / ".code"  # the project's Python files as they were submitted
        self.tickets = path / ".submitit" / "tickets.json"  # the jobs that are in a cluster's queue

    def exists(self) -> bool:
        """Whether a sweep has been submitted here."""
        return self.sweep_file.exists()

    def report_is_stale(self) -> bool:
        """Whether the summary or the report is missing, or older than a job's result, as after a kill."""
        if not (self.summary.exists() and self.report.exists()):
            return True
        written = min(self.summary.stat().st_mtime_ns, self.report.stat().st_mtime_ns)
        results = (RunDir(folder).result for folder in self.path.glob("*/"))
        return any(result.exists() and result.stat().st_mtime_ns > written for result in results)


class RunDir(_Directory):
    """The paths in a run's directory. Making this object touches nothing on the disk."""

    def __init__(self, path: Path):
        super().__init__(path)
        self.config = path / "config.yaml"
        self.environment = path / "environment.json"
        self.metrics = MetricsFile(path / "metrics.jsonl")
        self.result = path / "result.json"
        self.log = path / "run.log"
        self.output = path / "output.log"  # what a sweep's job prints
        self.checkpoints = path / "checkpoints"
        self.weights = path / "weights"
        self.predictions = path / "predictions"
        self.control = path / "control"  # requests to the live run, and its replies
        self.changes = path / "changes.jsonl"  # the requests that a resume must repeat

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint of this step is, or would be."""
        return self.checkpoints / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a checkpoint, in rising order."""
        steps = map(checkpoint_step, self.checkpoints.glob("step-*"))
        return sorted(step for step in steps if step is not None)

    def require_usable(self) -> None:
        """Refuse a directory in which a run would overwrite a sweep, or someone's own files."""
        require(not SweepDir(self.path).exists(), f"{self.path} holds a sweep. Continue it with resume=DIR.")
        if self.environment.exists() or self.log.exists():
            return
        for path in (self.config, self.metrics.path, self.result, self.checkpoints, self.weights, self.predictions):
            require(not path.exists(), f"{self.path} is not a run's, and already has a {path.name}.")

    def read_result(self) -> Result | None:
        """Read result.json. There is none while the run is live, or after it was killed; see also `outcome`."""
        return read_result(self.result) if self.result.exists() else None

    def write_result(self, result: Result) -> None:
        """Record how this start ended."""
        write_result(self.result, result)

    def was_started(self) -> bool:
        """Whether a run has written anything here."""
        return any(path.is_file() for path in (self.environment, self.metrics.path, self.result, self.log))

    def outcome(self) -> Result:
        """Say how the run ended, or how far it has come, whatever state its directory is in.

        This is the stored result, if there is one that can be read. Otherwise the status is `pending` (it never
        started), `running`, `killed` (it ended without a result) or `damaged` (the result cannot be read). A run
        that is running or was killed has the step and metrics that it last logged.
        """
        if not self.was_started():
            return Result(self.path, "pending")
        try:
            stored = self.read_result()
        except RunError as error:
            return Result(self.path, "damaged", reason=str(error))
        if stored:
            return stored
        latest: dict[str, Any] = {"step": 0}
        with suppress(DamagedFileError, OSError):  # The rows before the damage still count.
            for row in self.metrics.rows():
                latest.update({name: value if is_number(value) else None for name, value in row.items()})
        step = latest.pop("step")
        if self.is_live():
            return Result(self.path, "running", step, latest)
        return Result(self.path, "killed", step, latest, reason="it ended without writing a result")

    def record_ending(self, status: str, reason: str, trace: str = "", unless: Collection[str] = ()) -> Result:
        """Store how a run ended whose processes are gone, as seen by whoever started them, and return its result.

        A finished result and a damaged file are never replaced. If nothing can be stored, because the disk is full
        or another start holds the lock, the returned result still has this status and reason.

        `status` is `failed` or `interrupted`, and `trace` goes to run.log. `unless` lists the statuses that fit what
        was seen: the run's own result stands if it has one of them.
        """
        found = self.outcome()
        if found.finished or found.status in unless or (found.status, found.reason) == (status, reason):
            return found
        if found.status == "damaged":
            return replace(found, status="failed")
        with suppress(RunError, OSError), self.locked():
            result = self.read_result() or Result(self.path, status, found.step)
            if not result.finished:  # Another start may have finished the run while this waited for the lock.
                result = replace(result, status=status, reason=reason)
                with self.log.open("a", encoding="utf-8") as log:
                    log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} ERROR {reason}\n{trace}")
                self.write_result(result)
            return result
        return Result(self.path, status, found.step, reason=reason)


def checkpoint_step(path: Path) -> int | None:
    """The step in the name of a checkpoint's folder, or None if the path has another name."""
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def create_new(wanted: Path) -> Path:
    """Make the directory `wanted`, or `wanted-2` and so on if another start got there first."""
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    path = wanted
    while True:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                return path
        path = next(numbered)


class MetricsFile:
    """The only reader and writer of metrics.jsonl, which has one JSON object a line, each with its `step`."""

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
