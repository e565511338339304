"""sweep.json: the jobs of a sweep, as they were submitted."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.core.errors import ConfigError, DamagedFileError
from framework.core.files import read_object, write_text
from framework.core.objective import Objective
from framework.core.schema import check_schema
from framework.rundir.result import Result

FORMAT = 1
NAME = "sweep.json"
SAFE_NAME = re.compile(r"\w[\w.+-]{0,254}", re.ASCII)
_JOB = {"name": str, "swept": dict, "config": dict, "settings": dict, "threads": (None, range(1, 2**16))}
_FORM = {"jobs": [_JOB], "options": dict, "launcher": dict, "search": (None, [str]), "git": (None, dict)}


@dataclass
class Entry:
    name: str  # of its folder
    swept: dict[str, Any]  # by override key, such as optimizer or optimizer.lr
    config: dict[str, Any]  # as config.yaml will hold it
    settings: dict[str, Any]  # the same, flat and resolved
    threads: int | None = None


@dataclass
class SweepFile:
    jobs: list[Entry] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # the config's `sweep` node
    launcher: dict[str, Any] = field(default_factory=dict)
    search: list[str] | None = None  # the command, where a sweeper chooses the jobs as it goes
    git: dict[str, Any] | None = None  # at the time of the snapshot

    def write(self, directory: Path) -> None:
        content = {"format": FORMAT, **vars(self), "jobs": [vars(entry) for entry in self.jobs]}
        write_text(directory / NAME, json.dumps(content))

    @classmethod
    def read(cls, directory: Path) -> "SweepFile":
        content = read_object(directory / NAME)
        if (found := content.pop("format", None)) != FORMAT:
            raise ConfigError(f"{directory} has format {found!r}; this version reads format {FORMAT}.")
        check_schema(content, _FORM, directory / NAME)
        jobs = [Entry(**{key: job[key] for key in _JOB}) for job in content["jobs"]]
        if len({job.name for job in jobs if SAFE_NAME.fullmatch(job.name)}) < len(jobs):
            raise DamagedFileError(f"{directory / NAME} does not give each job a folder of its own in the sweep.")
        return cls(jobs, **{key: content[key] for key in _FORM if key != "jobs"})


def ranked_best(result: Result, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The best evaluation, if that is what the run is ranked by."""
    return result.best if settings.get("checkpoint.use", "best") == "best" else None


def score(result: Result, settings: Mapping[str, Any]) -> tuple[Objective, float | None]:
    """What a finished run is ranked by, and its value: at the best checkpoint, unless `checkpoint.use` is last.

    A run without validation is ranked by its final training loss. A value that is not finite is None.
    """
    objective = Objective(settings.get("objective.metric", "val/loss"), settings.get("objective.direction"))
    if objective == Objective() and "val/loss" not in result.metrics:
        objective = Objective("train/loss")
    best = ranked_best(result, settings)
    value = best["value"] if best else result.metrics.get(objective.metric)
    return objective, value if value is not None and math.isfinite(value) else None
