"""The command for a sweep, which `-m` or `resume=SWEEP` asks for."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from framework.cli.directories import choose_directory, create_directory
from framework.compat.hydra import BASIC_SWEEPER, HydraCallbacks
from framework.config.loader import ConfigLoader
from framework.config.overrides import parse, value_of
from framework.config.schema import SweepOptions
from framework.core.errors import ConfigError, require
from framework.rundir.directory import RunDir, SweepDir
from framework.rundir.sweep import SweepFile
from framework.sweep.jobs import Composer, SweptJob, label, validate_all
from framework.sweep.search import search
from framework.sweep.sweep import Sweep


def run_sweep(loader: ConfigLoader, master: DictConfig, overrides: list[str]) -> int:
    """Start, extend or continue the sweep that the overrides describe, and return the exit status."""
    parsed = [parse(line) for line in overrides]
    require(
        value_of(parsed, "hydra.run.dir") is None, "hydra.run.dir is for a single run. A sweep takes hydra.sweep.dir."
    )
    require(value_of(parsed, "hydra.sweep.subdir") is None, "A job's folder is named from its swept values.")
    path, is_new = choose_directory(master, "sweep")
    stored = None
    if any(each.key_or_group == "resume" for each in parsed):
        path = Path(str(value_of(parsed, "resume")))
        is_new = False
        stored = _read_resumed(path, overrides)
        if stored.search is not None:  # The sweeper makes the same choices again, and finds those jobs done.
            overrides = [*stored.search, *(line for line in overrides if not line.startswith("resume="))]
            master = loader.load_configuration(loader.name, overrides, RunMode.MULTIRUN)
            stored = None
        elif stored.launcher and not _sets_hydra_group(overrides, "launcher"):
            with open_dict(master):
                master.hydra.launcher = OmegaConf.create(stored.launcher)

    options = _read_options(master, overrides, stored.options if stored else {})
    composer = Composer(loader, master, overrides)
    if stored:
        jobs = [composer.stored(entry) for entry in stored.jobs]
    elif master.hydra.sweeper["_target_"] == BASIC_SWEEPER:
        jobs = composer.grid(options.paired)
    else:
        jobs = None  # A sweeper proposes them as it goes.
    if master.dry_run:
        _dry_run(jobs)
        return 0

    require(not RunDir(path).environment.exists(), f"{path} holds a single run, not a sweep.")
    existed = path.exists() and not is_new
    directory = SweepDir(create_directory(path) if is_new else path)
    master.hydra.sweep.dir = str(directory.path.absolute()).replace("${", r"\${")
    try:
        with directory.locked():
            callbacks = HydraCallbacks(master)
            callbacks.on_multirun_start(config=master, config_name=loader.name)
            with closing(Sweep(directory, master, options, overrides if jobs is None else None)) as sweep:
                if jobs is None:
                    search(sweep, composer, loader, callbacks)
                else:
                    sweep.run(jobs)
            callbacks.on_multirun_end(config=master, config_name=loader.name)
            return sweep.conclude()
    finally:
        if not existed:
            directory.remove_if_unused()


def _read_resumed(path: Path, overrides: Sequence[str]) -> SweepFile:
    require(
        SweepDir(path).exists() and not any(parse(line).is_sweep_override() for line in overrides),
        "With -m, resume takes one sweep and no swept values. To add values to a sweep, repeat its command "
        "with them and with hydra.sweep.dir=DIR.",
    )
    stored = SweepFile.read(path)
    if stored.search is None:
        require(not _sets_hydra_group(overrides, "sweeper"), f"{path} is not a search, so it has no sweeper to set.")
    return stored


def _sets_hydra_group(overrides: Sequence[str], group: str) -> bool:
    return any(parse(line).key_or_group.startswith((f"hydra/{group}", f"hydra.{group}")) for line in overrides)


def _read_options(master: DictConfig, overrides: Sequence[str], stored: Mapping[str, Any]) -> SweepOptions:
    """Read the `sweep` node. A resumed sweep keeps its stored options, except those that this command sets."""
    values: Any = OmegaConf.to_container(master.sweep, resolve=True)
    typed = {parse(line).key_or_group for line in overrides}
    values |= {key: value for key, value in stored.items() if f"sweep.{key}" not in typed}
    # An unknown key is refused when the jobs are validated, with the place that it came from.
    return SweepOptions(**{field.name: values[field.name] for field in fields(SweepOptions)})


def _dry_run(jobs: list[SweptJob] | None) -> None:
    if not jobs:
        raise ConfigError("dry_run cannot list the jobs of a search, which depend on each other's results.")
    validate_all(jobs)
    from framework.cli.dry_run import dry_run

    dry_run({label(each.swept): each.job for each in jobs})
