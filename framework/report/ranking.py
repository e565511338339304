"""Finding and reading runs, in whatever state they are, working out which settings differ, and ranking them."""

import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from framework.config.stored import read_config, settings_of
from framework.config.tree import flat
from framework.core.errors import ConfigError, RunError, describe_error, require
from framework.core.objective import Objective
from framework.rundir.directory import RunDir, SweepDir
from framework.rundir.sweep import Entry, SweepFile, ranked_best, score

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# All but the first two come from a file that parses, but holds a value of the wrong kind.
_DAMAGE = (RunError, OSError, AttributeError, LookupError, TypeError, ValueError, ArithmeticError)

# The order in which runs without a rank are listed: those that need the user's attention come first.
_STATUS_ORDER = ("failed", "damaged", "killed", "completed", "stopped", "interrupted", "running", "pending")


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


def is_finite(value: object) -> bool:
    """Whether a value from a file is a finite number."""
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _read_run(directory: Path, entry: Entry | None = None) -> Run:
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


def find_runs(directories: Sequence[Path]) -> list[Run]:
    """Return each run in or beneath the directories once. A sweep's jobs come in the order of submission."""
    found: dict[Path, Run] = {}
    for directory in directories:
        if not directory.is_dir():
            raise ConfigError(f"{directory} {'is not a directory' if directory.exists() else 'does not exist'}.")
        runs = list(_runs_at(directory))
        require(runs, f"{directory} holds no runs. Give a run's directory, a sweep's, or a folder that has some.")
        for run in runs:
            real_path = run.directory.resolve()
            if real_path not in found or run.swept:  # A job that is found through its sweep knows more about itself.
                found[real_path] = run
    common = os.path.commonpath([os.path.dirname(os.path.abspath(run.directory)) for run in found.values()])
    for run in found.values():
        run.name = os.path.relpath(run.directory, common)
    return list(found.values())


def _runs_at(directory: Path, descend: bool = True) -> Iterator[Run]:
    try:
        if SweepDir(directory).exists():
            yield from _jobs_of(directory)
        elif RunDir(directory).was_started():
            yield _read_run(directory)
        elif descend:
            yield from _runs_beneath(directory)
    except OSError as error:
        yield Run(directory, status="damaged", reason=f"it cannot be read: {error.strerror}")


def _runs_beneath(directory: Path) -> Iterator[Run]:
    for child in sorted(directory.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            # A link may stand for a run or a sweep. One to any other folder could lead in a circle.
            yield from _runs_at(child, descend=not child.is_symlink())


def _jobs_of(sweep: Path) -> Iterator[Run]:
    try:
        entries = SweepFile.read(sweep).jobs
    except RunError as error:
        yield Run(SweepDir(sweep).sweep_file, status="damaged", reason=str(error))
        yield from _runs_beneath(sweep)
    else:
        yield from (_read_run(sweep / entry.name, entry) for entry in entries)


def setting_text(value: object) -> str:
    """Return a setting's value in full, spelt as YAML would take it."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


@dataclass(eq=False)
class Configuration:
    """Runs that differ only in their seed, with the best first."""

    runs: list[Run]

    @property
    def best_run(self) -> Run:
        """The run with the best score, which stands for the configuration in tables."""
        return self.runs[0]

    @cached_property
    def scores(self) -> list[float]:
        return [run.value for run in self.runs if run.finished and run.value is not None]

    @cached_property
    def mean(self) -> float:
        return statistics.mean(self.scores)

    @property
    def std(self) -> float | None:
        """The sample standard deviation of the scores, or None if there is only one."""
        count = len(self.scores)
        return math.dist(self.scores, [self.mean] * count) / math.sqrt(count - 1) if count > 1 else None


@dataclass
class Ranking:
    """The configurations that share an objective, with the best mean first."""

    objective: Objective
    configurations: list[Configuration]

    @property
    def runs(self) -> list[Run]:
        """The runs that have a final score, in the order of their configurations."""
        return [run for configuration in self.configurations for run in configuration.runs if run.ranked]

    @property
    def best_run(self) -> Run:
        """The run with the best score. If its seed was lucky, it does not belong to the best configuration."""
        return min(self.runs, key=lambda run: run.cost)


class Comparison:
    """Any runs, grouped into configurations and ranked, with the largest ranking first."""

    def __init__(self, runs: list[Run]):
        self.runs = runs
        self._runs_with_config = [run for run in runs if run.settings]  # A run started from Python has none.
        self.swept = _unique(key for run in runs for key in run.swept)
        all_keys = _unique(key for run in self._runs_with_config for key in run.settings)
        self.differing = _unique([*self.swept, *filter(self._differs, all_keys)])
        configurations = self._group_seeds()
        self.rankings = _rank(configuration for configuration in configurations if configuration.scores)
        self.configurations = [configuration for ranking in self.rankings for configuration in ranking.configurations]
        self.configurations += [configuration for configuration in configurations if not configuration.scores]
        unranked = [run for run in runs if not run.ranked]
        self.unranked = sorted(unranked, key=lambda run: (_STATUS_ORDER.index(run.status), run.cost))

    @cached_property
    def naming_keys(self) -> list[str]:
        """The keys that name a configuration: those swept, and the differing ones that do not just follow from them.

        So `optimizer=sgd,adamw` stands for all the keys that it brings with it, whereas a sampled value is shown.
        """
        runs = self._runs_with_config
        causes = [key for key in self.swept if key not in ("seed", "trial")]
        choices = [setting_text([run.setting(key) for key in causes]) for run in runs]
        sweeps = [str(run.directory.parent if run.swept else run.directory) for run in runs]

        def is_constant_within(groups: list[str], key: str) -> bool:
            pairs = {(group, setting_text(run.setting(key))) for group, run in zip(groups, runs)}
            return len(pairs) == len(set(groups))

        def follows(key: str) -> bool:
            # A key that differs only from one sweep to the next goes along with the swept values by accident.
            return is_constant_within(choices, key) and not is_constant_within(sweeps, key)

        seeded = {key for run in self.runs for key in run.seeded}
        return [key for key in self.differing if key not in seeded and (key in self.swept or not follows(key))]

    def _differs(self, key: str) -> bool:
        first = self._runs_with_config[0].settings.get(key)
        return any(run.settings.get(key) != first for run in self._runs_with_config)

    def _group_seeds(self) -> list[Configuration]:
        groups: dict[str | Run, list[Run]] = defaultdict(list)
        for run in self.runs:
            unseeded = setting_text([None if key in run.seeded else run.settings.get(key) for key in self.differing])
            groups[unseeded if run.settings else run].append(run)  # A run without a config stands alone.
        return [Configuration(sorted(runs, key=lambda run: (not run.ranked, run.cost))) for runs in groups.values()]


def _unique(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))


def _rank(configurations: Iterable[Configuration]) -> list[Ranking]:
    """Return a ranking for each objective, because an accuracy cannot be ranked against a loss."""
    rankings: dict[str, Ranking] = {}
    for configuration in configurations:
        objective = configuration.best_run.objective
        assert objective is not None
        rankings.setdefault(repr(objective), Ranking(objective, [])).configurations.append(configuration)
    for ranking in rankings.values():
        ranking.configurations.sort(key=lambda configuration: ranking.objective.cost(configuration.mean))
    return sorted(rankings.values(), key=lambda ranking: -len(ranking.configurations))
