"""A run's directory: every path in it, its lock, and its result."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from framework.core.errors import ConfigError, RunError, require
from framework.core.files import writing
from framework.rundir.metrics_file import MetricsFile
from framework.rundir.result import Result, read_result, write_result

_CHECKPOINT_NAME = re.compile(r"step-(\d+)")
_LOCK_WAIT = 2  # seconds for the processes of a killed start to release the lock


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


class SweepDir(_Directory):
    """The paths in a sweep's directory. Each job has a `RunDir` beside them."""

    def __init__(self, path: Path):
        super().__init__(path)
        self.sweep_file = path / "sweep.json"
        self.summary = path / "summary.csv"
        self.code = path / ".code"

    def exists(self) -> bool:
        """Whether a sweep has been submitted here."""
        return self.sweep_file.exists()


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
        """How the latest start ended. There is no result while the run is live, or after it was killed."""
        return read_result(self.result) if self.result.exists() else None

    def write_result(self, result: Result) -> None:
        """Record how this start ended."""
        write_result(self.result, result)

    def result_of_job(self) -> Result | None:
        """Like `read_result`, but a damaged file fails only its own job."""
        try:
            return self.read_result()
        except RunError as error:
            return Result(self.path, "failed", reason=str(error))


def checkpoint_step(path: Path) -> int | None:
    """The step in the name of a checkpoint's folder, or None if the path has another name."""
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def create_new(wanted: Path) -> Path:
    """Make the directory `wanted`, or `wanted-2` and so on if another start got there first."""
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                path.mkdir()
            except FileExistsError:
                continue
        break
    return path
