"""Reading and writing sweep.json, which lists a sweep's jobs, and the score by which jobs are ranked."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from framework.core.errors import ConfigError, DamagedFileError
from framework.core.files import check_schema, read_json_object, write_text
from framework.core.objective import Objective
from framework.rundir.directory import SweepDir
from framework.rundir.result import Result

FORMAT = 1
_SAFE_NAME = re.compile(r"\w[\w.+-]{0,254}", re.ASCII)
_ENTRY = {"name": str, "swept": dict, "config": dict, "settings": dict, "threads": (None, range(1, 2**16))}
_SCHEMA = {"jobs": [_ENTRY], "options": dict, "launcher": dict, "search": (None, [str]), "git": (None, dict)}


@dataclass
class Entry:
    """One job of a sweep, as it was submitted."""

    name: str  # the name of the job's folder
    swept: dict[str, Any]  # the swept values by override key, such as optimizer or optimizer.lr
    config: dict[str, Any]  # the config as config.yaml will hold it
    settings: dict[str, Any]  # the same config, flat and resolved
    threads: int | None = None  # the thread count that the job was first given


@dataclass
class SweepFile:
    """The content of sweep.json."""

    jobs: list[Entry] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # the config's `sweep` node
    launcher: dict[str, Any] = field(default_factory=dict)  # `hydra.launcher`, or empty for the default launcher
    search: list[str] | None = None  # the command's overrides, if a sweeper chooses the jobs as it goes
    git: dict[str, Any] | None = None  # the repository's state when the code was frozen

    def write(self, directory: Path) -> None:
        """Write the file into a sweep's directory."""
        content = {"format": FORMAT, **vars(self), "jobs": [vars(entry) for entry in self.jobs]}
        write_text(SweepDir(directory).sweep_file, json.dumps(content))

    @classmethod
    def read(cls, directory: Path) -> "SweepFile":
        """Read the file in a sweep's directory, and refuse one that is damaged or of another format."""
        path = SweepDir(directory).sweep_file
        content = read_json_object(path)
        if (found := content.get("format")) != FORMAT:
            raise ConfigError(f"{directory} has format {found!r}; this version reads format {FORMAT}.")
        check_schema(content, _SCHEMA, path)
        jobs = [Entry(**{key: job[key] for key in _ENTRY}) for job in content["jobs"]]
        if len({job.name for job in jobs if _SAFE_NAME.fullmatch(job.name)}) < len(jobs):
            raise DamagedFileError(f"{path} does not give each job a folder of its own in the sweep.")
        return cls(jobs, **{key: content[key] for key in _SCHEMA if key != "jobs"})


def fingerprint(settings: Mapping[str, Any]) -> str:
    """Hash a job's settings or its swept values, to know the job again in a later command."""
    return hashlib.sha256(json.dumps(sorted(settings.items()), default=str).encode()).hexdigest()


class Score(NamedTuple):
    """What a run is ranked by, and its value. The value is None if it is missing or not finite."""

    objective: Objective
    value: float | None


def ranked_best(result: Result, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The best evaluation, if that is what the run is ranked by."""
    return result.best if settings.get("checkpoint.use", "best") == "best" else None


def score(result: Result, settings: Mapping[str, Any]) -> Score:
    """Score a run at its best checkpoint, or at its last if `checkpoint.use` says so.

    A run without validation is scored by its final training loss.
    """
    objective = Objective(settings.get("objective.metric", "val/loss"), settings.get("objective.direction"))
    if objective == Objective() and "val/loss" not in result.metrics:
        objective = Objective("train/loss")
    best = ranked_best(result, settings)
    value = best["value"] if best else result.metrics.get(objective.metric)
    return Score(objective, value if value is not None and math.isfinite(value) else None)
