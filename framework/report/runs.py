"""What one run's directory says about it, in whatever state it is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from framework.config.stored import read_config, settings_of
from framework.config.tree import flat
from framework.core.errors import RunError, describe
from framework.core.objective import Objective
from framework.report.history import History, is_finite
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.rundir.sweep import Entry, ranked_best, score

_SIGNS = ("environment.json", "metrics.jsonl", "result.json", "run.log")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# All but the first two come from a file that parses, but holds a value of the wrong kind.
_DAMAGE = (RunError, OSError, AttributeError, LookupError, TypeError, ValueError, ArithmeticError)


@dataclass(eq=False)
class Run:
    directory: Path
    name: str = ""  # its path from the folder that all the report's runs share
    status: str = "pending"  # a result's, or pending, running, killed or damaged
    reason: str = ""
    step: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # empty for a run started from Python
    swept: dict[str, Any] = field(default_factory=dict)
    seeded: set[str] = field(default_factory=set)  # `seed`, and the keys that refer to it
    metrics: dict[str, float | None] = field(default_factory=dict)
    objective: Objective | None = None
    value: float | None = None  # of the objective; so far, if the run is not finished
    checkpoint: str = ""  # where the value comes from: best, last, or an evaluation's source

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "stopped")

    @property
    def ranked(self) -> bool:
        return self.finished and self.value is not None

    @property
    def cost(self) -> float:
        return (self.objective or Objective()).cost(self.value)

    def setting(self, key: str) -> Any:
        """A group, such as `optimizer`, is known only from the sweep."""
        return self.settings.get(key, self.swept.get(key))


def is_run(directory: Path) -> bool:
    return any((directory / name).is_file() for name in _SIGNS)


def read_run(directory: Path, entry: Entry | None = None) -> Run:
    run = Run(directory)
    try:
        if entry:
            run.swept, run.settings = dict(entry.swept), dict(entry.settings)
        _read_settings(run, entry)
        if is_run(directory):
            _read_outcome(run)
    except _DAMAGE as error:
        run.status, run.reason, run.value = "damaged", describe(error), None
    return run


def _read_settings(run: Run, entry: Entry | None) -> None:
    config = entry.config if entry else {}
    path = run.directory / "config.yaml"
    if path.exists() and not (entry and _holds(path, config)):
        config = read_config(run.directory)
        run.settings = settings_of(config)
    run.seeded = {"seed"} | {key for key, value in flat(config).items() if "${seed}" in str(value)}


def _holds(path: Path, config: dict[str, Any]) -> bool:
    """False for a job that was continued alone, with other settings. Ten times as fast as `read_config`."""
    try:
        return bool(yaml.load(path.read_bytes(), _LOADER) == config)
    except yaml.YAMLError:
        return False


def _read_outcome(run: Run) -> None:
    result = RunDir(run.directory).read_result() or _so_far(run)
    run.status, run.reason, run.step = result.status, str(result.reason or ""), int(result.step)
    run.metrics = {name: value if is_finite(value) else None for name, value in result.metrics.items()}
    settings = run.settings
    if result.best and not settings:
        settings = {"objective.metric": result.best["metric"], "objective.direction": result.best["direction"]}
    run.objective, run.value = score(result, settings)
    run.checkpoint = "best" if ranked_best(result, settings) else "last"
    if settings.get("mode") == "evaluate":
        run.checkpoint = "source"
    if run.finished and run.value is None:
        metric = run.objective.metric
        run.reason = f"its {metric} is not finite" if metric in run.metrics else f"it has no {metric}"


def _so_far(run: Run) -> Result:
    """In place of the result that a run has not written."""
    history = History(run.directory)
    latest: dict[str, Any] = {name: curve[-1][1] for name, curve in history.curves.items()}
    step = max((curve[-1][0] for curve in history.curves.values()), default=0)
    if RunDir(run.directory).is_live():
        return Result(run.directory, "running", step, latest)
    return Result(run.directory, "killed", step, latest, reason="it ended without writing a result")
