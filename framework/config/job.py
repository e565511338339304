"""A composed config, with all else that its run needs. Ranks and sweep jobs get this, and parse no command line.

Beside a job, functions pass `master`. That is Hydra's word for the config of the whole command, with its `hydra` node.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from framework.config import resolve
from framework.config.loader import ConfigLoader
from framework.config.schema import UNSTORED_KEYS
from framework.config.stored import Changes, settings_of
from framework.config.tree import MISSING, dotted, leaves
from framework.core.errors import ConfigError


@dataclass
class Job:
    """One run that the command line asks for. Composing fills the first five fields, and the launcher the rest."""

    config: dict[str, Any]  # as config.yaml will hold it
    origins: Mapping[str, str] = field(default_factory=dict)  # by dotted key, the file or option that set it
    referenced: set[str] = field(default_factory=set)  # the dotted keys that interpolations read
    command: dict[str, Any] = field(default_factory=dict)  # the keys that are not stored, such as `resume`
    swept: dict[str, Any] = field(default_factory=dict)  # the values that set it apart from its sweep's other jobs
    directory: Path = Path()
    changes: Changes = field(default_factory=Changes)  # from the config that the directory holds
    rewind: int | None = None  # the step whose checkpoint to continue from, in place of the newest
    group: str | None = None  # the name of the sweep that the job belongs to
    number: int | None = None  # the job's place in that sweep
    threads: int | None = None  # the threads of each rank, where the config does not say
    pause_at: int | None = None  # the step after which the run saves and ends, to be continued later

    @property
    def name(self) -> str:
        """The name of the job's folder, by which a sweep and its launcher know it."""
        return self.directory.name

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config by dotted key, for comparing and showing. It holds nothing from the environment."""
        return settings_of(self.config)

    def values(self) -> dict[str, Any]:
        """The nested config with every interpolation resolved, for building the run. It may hold secrets."""
        return resolve.for_running(self.config, self.directory)

    def located(self, error: ConfigError) -> ConfigError:
        """If the error's message begins with a key, return the error with that key's origin after it."""
        first_word, _, rest = str(error).partition(" ")
        origin = self.origins.get(first_word.partition("=")[0].rstrip(":"))
        if origin is None or rest.startswith("("):
            return error
        colon = ":" if first_word.endswith(":") else ""
        return ConfigError(f"{first_word.rstrip(':')} ({origin}){colon} {rest}")


def compose_job(
    loader: ConfigLoader,
    master: DictConfig,
    lines: Sequence[str],
    number: int = 0,
    stored: Mapping[str, Any] | None = None,
) -> Job:
    """Compose a job, and refuse it if a value is missing or an interpolation is broken.

    `lines` are the job's overrides, and `number` is its place in its sweep. `stored` is a run's config to start from
    in place of an experiment.
    """
    tree, choices = loader.compose(lines, stored)
    job = Job(tree.root, tree.origins, resolve.references(tree.root) | _referenced_by_hydra(master))
    of_this_job = {f"runtime.choices.{group}": option for group, option in choices.items()}
    of_this_job |= {"job.num": number, "job.id": number}

    def read_hydra(path: str) -> Any:
        return of_this_job.get(path, OmegaConf.select(master.hydra, path))

    try:
        if missing := [dotted(key) for key, value in leaves(tree.root, lists=True) if value == MISSING]:
            others = f" (so must {', '.join(missing[1:])})" if missing[1:] else ""
            raise ConfigError(f"{missing[0]} must be set{others}.")
        job.config = resolve.for_storing(tree.root, read_hydra)
        job.command = {key: job.config.pop(key, None) for key in UNSTORED_KEYS}
        job.settings = settings_of(job.config)  # Doing this at once shows a broken interpolation.
    except ConfigError as error:
        raise job.located(error) from error
    return job


def _referenced_by_hydra(master: DictConfig) -> set[str]:
    """The keys that the names of Hydra's directories and of its job are made from."""
    referenced = set()
    for node, name in ((master.hydra.run, "dir"), (master.hydra.sweep, "dir"), (master.hydra.job, "name")):
        referenced |= resolve.references(dict(node.items_ex(resolve=False, keys=[name])))
    return referenced
