"""Which settings differ between runs, and which configuration won."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from framework.core.objective import Objective
from framework.report.runs import Run

_URGENCY = ("failed", "damaged", "killed", "completed", "stopped", "interrupted", "running", "pending")


def text(value: Any) -> str:
    """A setting in full, spelt as in YAML."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


@dataclass(eq=False)
class Configuration:
    """Runs that differ only in their seed, the best first."""

    runs: list[Run]

    @cached_property
    def values(self) -> list[float]:
        return [run.value for run in self.runs if run.finished and run.value is not None]

    @cached_property
    def mean(self) -> float:
        return statistics.mean(self.values)

    @property
    def spread(self) -> float | None:
        """The sample standard deviation, which one seed does not have."""
        count = len(self.values)
        return math.dist(self.values, [self.mean] * count) / math.sqrt(count - 1) if count > 1 else None


@dataclass
class Ranking:
    objective: Objective
    configurations: list[Configuration]

    @property
    def runs(self) -> list[Run]:
        return [run for configuration in self.configurations for run in configuration.runs if run.ranked]


class Comparison:
    def __init__(self, runs: list[Run]):
        self.runs = runs
        self._configured = [run for run in runs if run.settings]
        self.swept = _each_once(key for run in runs for key in run.swept)
        keys = _each_once(key for run in self._configured for key in run.settings)
        self.differing = _each_once([*self.swept, *(key for key in keys if self._varies(key))])
        self.unranked = sorted(
            (run for run in runs if not run.ranked), key=lambda run: (_URGENCY.index(run.status), run.cost)
        )
        configurations = self._configurations()
        self.rankings = _rankings(each for each in configurations if each.values)
        self.configurations = [each for ranking in self.rankings for each in ranking.configurations]
        self.configurations += [each for each in configurations if not each.values]

    def _varies(self, key: str) -> bool:
        first = self._configured[0].settings.get(key)
        return any(run.settings.get(key) != first for run in self._configured)

    def _configurations(self) -> list[Configuration]:
        groups: dict[object, list[Run]] = defaultdict(list)
        for run in self.runs:
            identity = text([None if key in run.seeded else run.settings.get(key) for key in self.differing])
            groups[identity if run.settings else run].append(run)
        return [Configuration(sorted(runs, key=lambda run: (not run.ranked, run.cost))) for runs in groups.values()]

    @cached_property
    def keys(self) -> list[str]:
        """The settings that name a configuration: those swept, and those that do not just follow from them.

        So `optimizer=sgd,adamw` stands for all the keys that it brings, while a sampled value is shown.
        """
        seeded = {key for run in self.runs for key in run.seeded}
        causes = [key for key in self.swept if key not in ("seed", "trial")]
        cases = [text([run.setting(key) for key in causes]) for run in self._configured]
        sweeps = [str(run.directory.parent if run.swept else run.directory) for run in self._configured]

        def decided_by(groups: list[str], key: str) -> bool:
            pairs = {(group, text(run.setting(key))) for group, run in zip(groups, self._configured)}
            return len(pairs) == len(set(groups))

        def follows(key: str) -> bool:
            # What differs only from one sweep to the next goes along with the swept values by accident.
            return decided_by(cases, key) and not decided_by(sweeps, key)

        return [key for key in self.differing if key not in seeded and (key in self.swept or not follows(key))]


def _each_once(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))


def _rankings(configurations: Iterable[Configuration]) -> list[Ranking]:
    """One for each objective, because an accuracy cannot be ranked against a loss."""
    rankings: dict[str, Ranking] = {}
    for configuration in configurations:
        objective = configuration.runs[0].objective
        assert objective
        rankings.setdefault(repr(objective), Ranking(objective, [])).configurations.append(configuration)
    for ranking in rankings.values():
        ranking.configurations.sort(key=lambda each: ranking.objective.cost(each.mean))
    return sorted(rankings.values(), key=lambda ranking: -len(ranking.configurations))
