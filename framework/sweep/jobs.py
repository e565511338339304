"""The jobs that a command line sweeps over: listing, composing, checking and naming them."""

import copy
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from framework.config.job import Job, compose_job
from framework.config.loader import ConfigLoader
from framework.config.overrides import parse
from framework.core.errors import ConfigError, require, require_choice
from framework.launch.processes import preload, stay_forkable, without_collection
from framework.rundir.sweep import Entry

_MOST_JOBS = 10_000
_LONGEST_NAME = 100


def label(swept: Mapping[str, Any]) -> str:
    """Name a job in a message, by its swept values."""
    return " ".join(f"{key}={value}" for key, value in swept.items()) or "(no swept values)"


class Composer:
    """Composes the jobs of one command, given its config and all of its overrides."""

    def __init__(self, loader: ConfigLoader, master: DictConfig, overrides: Sequence[str]):
        self._loader = loader
        self._master = master
        self._fixed_keys = {each.key_or_group for each in map(parse, overrides) if not each.is_sweep_override()}
        self._hydra_overrides = [line for line in overrides if parse(line).is_hydra_override()]
        self._job_overrides = [line for line in overrides if not parse(line).is_hydra_override()]
        self._composed = 0

    def grid(self, paired: Sequence[str]) -> list[Job]:
        """Compose a job for every combination of the swept values. The `paired` keys move together instead."""
        from_config = [f"{key}={values}" for key, values in (self._master.hydra.sweeper.params or {}).items()]
        choices = {
            each.get_key_element(): self._choices(each) for each in map(parse, [*from_config, *self._job_overrides])
        }
        return [self.chosen(overrides) for overrides in _combinations(choices, paired)]

    def chosen(self, overrides: Sequence[str]) -> Job:
        """Compose the job for overrides that have one value for each key."""
        parsed = map(parse, overrides)
        swept = {each.key_or_group: each.value() for each in parsed if each.key_or_group not in self._fixed_keys}
        return self._compose(overrides, swept, None)

    def stored(self, entry: Entry) -> Job:
        """Compose a job of sweep.json again, with this command's overrides."""
        return self._compose(self._job_overrides, entry.swept, entry.config)

    def _compose(self, overrides: Sequence[str], swept: dict[str, Any], stored: Mapping[str, Any] | None) -> Job:
        try:
            job = compose_job(self._loader, self._master, [*self._hydra_overrides, *overrides], self._composed, stored)
        except ConfigError as error:
            raise ConfigError(f"In the job {label(swept)}: {error}") from error
        self._composed += 1
        job.swept = swept
        return job

    def _choices(self, override: Override) -> list[str]:
        """Turn `key=a,b` into `key=a` and `key=b`."""
        if not override.is_sweep_override():
            return [str(override.input_line)]
        key = override.get_key_element()
        require(
            override.is_discrete_sweep(),
            f"{override.input_line} needs hydra/sweeper=optuna. For random search, sweep trial=range(N) and "
            f"set {key}='${{uniform:LOW,HIGH}}'.",
        )
        override = copy.copy(override)
        override.config_loader = self._loader  # glob() asks it for a group's options.
        values = list(itertools.islice(override.sweep_string_iterator(), _MOST_JOBS + 1))
        require(values, f"{override.input_line} has no values.")
        return [f"{key}={value}" for value in values]


def _combinations(choices: Mapping[str, list[str]], paired: Sequence[str]) -> list[list[str]]:
    """List each job's overrides, given the overrides to choose from for each key."""
    unpaired = dict(choices)
    together = []
    for name in paired:
        require_choice("The key in sweep.paired", name, [key.lstrip("+") for key in unpaired])
        together.append(unpaired.pop(next(key for key in unpaired if key.lstrip("+") == name)))
    counts = [len(overrides) for overrides in together]
    require(len(set(counts)) < 2, f"The keys in sweep.paired must have equally many values, not {counts}.")
    # A point on an axis is a tuple of overrides. The paired keys share one axis.
    axes = [[(override,) for override in overrides] for overrides in unpaired.values()]
    if together:
        axes.append(list(zip(*together)))
    require_few_enough(math.prod(map(len, axes)))
    return [list(itertools.chain(*points)) for points in itertools.product(*axes)]


def require_few_enough(count: int) -> None:
    """Refuse a sweep of so many jobs that a range is probably mistyped."""
    require(count <= _MOST_JOBS, f"A sweep can have at most {_MOST_JOBS:,} jobs, and this has more.")


def validate_all(jobs: Sequence[Job], ranks: int | None = None) -> None:
    """Check every job, on `ranks` ranks if a cluster decides that. This leaves the process ready to fork them."""
    with without_collection():
        stay_forkable()
        from framework.config.instantiate import validate

        for job in jobs:
            try:
                validate(job, ranks)
            except ConfigError as error:
                raise ConfigError(f"In the job {label(job.swept)}: {error}") from error
            preload(job.settings)


def folder_name(swept: Mapping[str, Any], taken: set[str], fingerprint: str) -> str:
    """Name a job's folder by its swept values, so that it is safe to type. `taken` holds names in lower case.

    A name that had to be changed, or that is taken, ends with the start of the job's fingerprint.
    """
    wanted = "_".join(f"{key}-{value}" for key, value in swept.items()) or "run"
    name = re.sub(r"[^\w.+-]+", "-", wanted, flags=re.ASCII).strip(".+-")[:_LONGEST_NAME]
    if name != wanted or name.lower() in taken:
        return f"{name}_{fingerprint[:8]}"
    return name
