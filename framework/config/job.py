"""A finished config. Ranks and sweep jobs get this, and never parse the command line again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from framework.config import resolve
from framework.config.loader import ConfigLoader
from framework.config.stored import Changes, settings_of
from framework.config.tree import dotted, leaves
from framework.core.errors import ConfigError

# These belong to one command, and are not part of what a run is.
_OF_THE_COMMAND = ("resume", "dry_run", "sweep")


@dataclass
class Job:
    config: dict[str, Any]  # the stored view
    origins: Mapping[str, str] = field(default_factory=dict)
    referenced: set[str] = field(default_factory=set)  # keys that interpolations read
    command: dict[str, Any] = field(default_factory=dict)
    directory: Path = Path()
    changes: Changes = field(default_factory=Changes)
    rewind: int | None = None
    group: str | None = None  # the sweep's name
    number: int | None = None  # the job's place in its sweep
    threads: int | None = None  # for each rank, where the config does not say
    pause_at: int | None = None  # the step after which the run saves and ends, to be continued later

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.config)

    def values(self) -> dict[str, Any]:
        return resolve.values(self.config, self.directory)

    def located(self, error: ConfigError) -> ConfigError:
        """The error, with the origin of the key that it begins with."""
        first, _, rest = str(error).partition(" ")
        origin = self.origins.get(first.partition("=")[0].rstrip(":"))
        if origin is None or rest.startswith("("):
            return error
        return ConfigError(f"{first.rstrip(':')} ({origin}){':' * first.endswith(':')} {rest}")


def compose_job(
    loader: ConfigLoader,
    master: DictConfig,
    lines: Sequence[str],
    number: int = 0,
    stored: Mapping[str, Any] | None = None,
) -> Job:
    tree, choices = loader.compose(lines, stored)
    facts = {"job.num": number, "job.id": number} | {
        f"runtime.choices.{group}": each for group, each in choices.items()
    }
    job = Job(tree.root, tree.origins, resolve.references(tree.root) | _read_by_hydra(master))
    missing = [dotted(key) for key, value in leaves(tree.root, lists=True) if value == "???"]
    try:
        if missing:
            raise ConfigError(
                f"{missing[0]} must be set{' (so must ' + ', '.join(missing[1:]) + ')' if missing[1:] else ''}."
            )
        job.config = resolve.frozen(tree.root, lambda path: facts.get(path, OmegaConf.select(master.hydra, path)))
        job.command = {key: job.config.pop(key, None) for key in _OF_THE_COMMAND}
        job.settings  # noqa: B018  # a broken interpolation shows here
    except ConfigError as error:
        raise job.located(error) from error
    return job


def _read_by_hydra(master: DictConfig) -> set[str]:
    folders = (
        master.hydra.run._get_node("dir"),
        master.hydra.sweep._get_node("dir"),
        master.hydra.job._get_node("name"),
    )
    return resolve.references({str(place): node._value() for place, node in enumerate(folders)})
