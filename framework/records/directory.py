"""Claiming a directory: a new one for each start, and a lock on one in use."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from framework.core.errors import ConfigError, require
from framework.core.files import writing

_WRITTEN = ("config.yaml", "metrics.jsonl", "result.json", "checkpoints", "weights", "predictions")
_DYING = 2  # seconds for the processes of a killed start to let go


def create_new(wanted: Path) -> Path:
    """`wanted`, or `wanted-2` and so on if another start got there first."""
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


def require_ours(directory: Path) -> None:
    """Refuse a directory in which a run would overwrite someone's files."""
    require(not (directory / "sweep.json").exists(), f"{directory} holds a sweep. Continue it with resume=DIR.")
    if not any((directory / name).exists() for name in ("environment.json", "run.log")):
        for name in _WRITTEN:
            require(not (directory / name).exists(), f"{directory} is not a run's, and already has a {name}.")


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    with writing(directory):
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock")
        try:
            lock.acquire(timeout=_DYING)
        except Timeout:
            raise ConfigError(f"{directory} is in use by a run that is still going.") from None
    try:
        yield
    finally:
        lock.release()


def is_live(directory: Path) -> bool:
    if not (directory / ".lock").exists():
        return False
    try:
        with FileLock(directory / ".lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a directory that can only be read
        return False
