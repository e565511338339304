"""Finding the runs beneath the directories that a user names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from framework.core.errors import RunError, require
from framework.report.runs import Run, is_run, read_run
from framework.rundir.sweep import NAME, SweepFile


def find_runs(directories: Sequence[Path]) -> list[Run]:
    """Each run once, however often it is named. A sweep's jobs come in the order of submission."""
    found: dict[Path, Run] = {}
    for directory in directories:
        require(directory.is_dir(), f"{directory} {'is not a directory' if directory.exists() else 'does not exist'}.")
        runs = list(_beneath(directory))
        require(runs, f"{directory} holds no runs. Give a run's directory, a sweep's, or a folder that has some.")
        for run in runs:
            key = run.directory.resolve()
            if key not in found or run.swept:
                found[key] = run
    paths = [os.path.abspath(run.directory) for run in found.values()]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    for run, path in zip(found.values(), paths):
        run.name = os.path.relpath(path, shared)
    return list(found.values())


def _beneath(directory: Path, descend: bool = True) -> Iterator[Run]:
    try:
        if (directory / NAME).exists():
            yield from _jobs(directory)
        elif is_run(directory):
            yield read_run(directory)
        elif descend:
            yield from _children(directory)
    except OSError as error:
        yield Run(directory, status="damaged", reason=f"it cannot be read: {error.strerror}")


def _children(directory: Path) -> Iterator[Run]:
    for child in sorted(directory.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            # A link may stand for a run or a sweep. One to any other folder could lead in a circle.
            yield from _beneath(child, descend=not child.is_symlink())


def _jobs(directory: Path) -> Iterator[Run]:
    try:
        entries = SweepFile.read(directory).jobs
    except RunError as error:
        yield Run(directory / NAME, status="damaged", reason=str(error))
        yield from _children(directory)
    else:
        yield from (read_run(directory / entry.name, entry) for entry in entries)
