"""What one run's directory says about it, in whatever state it is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from framework.config.stored import read_config, settings_of
from framework.config.tree import flat
from framework.core.errors import RunError, describe_error
from framework.core.objective import Objective
from framework.report.history import is_finite
from framework.rundir.directory import RunDir
from framework.rundir.sweep import Entry, ranked_best, score

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# All but the first two come from a file that parses, but holds a value of the wrong kind.
_DAMAGE = (RunError, OSError, AttributeError, LookupError, TypeError, ValueError, ArithmeticError)


@dataclass(eq=False)
class Run:
    """One run, as the report's tables and plots need it."""

    directory: Path
    name: str = ""  # its path from the folder that all the report's runs share
    status: str = "pending"  # as `RunDir.outcome` gives it
    reason: str = ""
    step: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # empty for a run started from Python
    swept: dict[str, Any] = field(default_factory=dict)
    seeded: set[str] = field(default_factory=set)  # `seed`, and the keys that refer to it
    metrics: dict[str, float | None] = field(default_factory=dict)
    objective: Objective | None = None
    value: float | None = None  # the objective's value, which is the one so far if the run is not finished
    checkpoint: str = ""  # where the value comes from: best, last, or an evaluation's source

    @property
    def finished(self) -> bool:
        """Whether the run's work is done."""
        return self.status in ("completed", "stopped")

    @property
    def ranked(self) -> bool:
        """Whether the run has a final score, and so a place in the ranking."""
        return self.finished and self.value is not None

    @property
    def cost(self) -> float:
        """The score as a number for which lower is better."""
        return (self.objective or Objective()).cost(self.value)

    def setting(self, key: str) -> Any:
        """The value of a key, or for a swept group such as `optimizer` the option that was chosen."""
        return self.settings.get(key, self.swept.get(key))


def is_run(directory: Path) -> bool:
    """Whether a run has written anything into the directory."""
    return RunDir(directory).was_started()


def read_run(directory: Path, entry: Entry | None = None) -> Run:
    """Read a run, given its entry in sweep.json if it is a sweep's job. Unreadable files give the status `damaged`."""
    run = Run(directory)
    try:
        _read_settings(run, entry)
        _read_outcome(run)
    except _DAMAGE as error:
        run.status = "damaged"
        run.reason = describe_error(error)
        run.value = None
    return run


def _read_settings(run: Run, entry: Entry | None) -> None:
    config = {}
    if entry:
        config = entry.config
        run.swept = dict(entry.swept)
        run.settings = dict(entry.settings)
    path = RunDir(run.directory).config
    # A job's config differs from its entry if the job was continued alone, with other settings.
    if path.exists() and not (entry and _file_holds(path, config)):
        config = read_config(run.directory)
        run.settings = settings_of(config)
    run.seeded = {"seed"} | {key for key, value in flat(config).items() if "${seed}" in str(value)}


def _file_holds(path: Path, config: dict[str, Any]) -> bool:
    """Compare a YAML file with a config, ten times as fast as `read_config` would read it."""
    try:
        return bool(yaml.load(path.read_bytes(), _YAML_LOADER) == config)
    except yaml.YAMLError:
        return False


def _read_outcome(run: Run) -> None:
    result = RunDir(run.directory).outcome()
    run.status = result.status
    run.reason = result.reason or ""
    if run.status in ("pending", "damaged"):
        return
    run.step = result.step
    run.metrics = {name: value if is_finite(value) else None for name, value in result.metrics.items()}
    settings = run.settings
    if result.best and not settings:
        settings = {"objective.metric": result.best["metric"], "objective.direction": result.best["direction"]}
    run.objective, run.value = score(result, settings)
    if settings.get("mode") == "evaluate":
        run.checkpoint = "source"
    else:
        run.checkpoint = "best" if ranked_best(result, settings) else "last"
    if run.finished and run.value is None:
        metric = run.objective.metric
        run.reason = f"its {metric} is not finite" if metric in run.metrics else f"it has no {metric}"
