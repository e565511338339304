"""The command for a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from framework.cli import directories
from framework.config.job import compose_job
from framework.config.loader import ConfigLoader
from framework.config.overrides import parse, value_of
from framework.core.errors import ConfigError, require, require_choice, require_count
from framework.launch.grid import expand
from framework.launch.sweep import Submission, Sweep, label, validate_all
from framework.rundir.directory import RunDir
from framework.rundir.sweep import NAME, SweepFile

_GRID = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


class Composer:
    """Turns the overrides that a sweeper chose into jobs."""

    def __init__(self, loader: ConfigLoader, master: DictConfig, lines: Sequence[str]):
        self.loader, self.master = loader, master
        parsed = [parse(line) for line in lines]
        self.fixed = {each.key_or_group for each in parsed if not each.is_sweep_override()}
        self.of_hydra = [str(each.input_line) for each in parsed if each.is_hydra_override()]
        self.count = 0

    def __call__(self, lines: Sequence[str], stored: Mapping[str, Any] | None = None, swept: Any = None) -> Submission:
        chosen = [each for each in map(parse, lines) if each.key_or_group not in self.fixed]
        swept = {each.key_or_group: each.value() for each in chosen} if swept is None else swept
        try:
            job = compose_job(self.loader, self.master, [*self.of_hydra, *lines], self.count, stored)
        except ConfigError as error:
            raise ConfigError(f"In the job {label(swept)}: {error}") from error
        self.count += 1
        return job, swept


def _options(master: DictConfig, lines: Sequence[str], stored: Mapping[str, Any]) -> dict[str, Any]:
    options: Any = OmegaConf.to_container(master.sweep, resolve=True)
    typed = {parse(line).key_or_group for line in lines}
    options |= {key: value for key, value in stored.items() if f"sweep.{key}" not in typed}
    if options["jobs"] is not None:
        require_count("sweep.jobs", options["jobs"])
    require_count("sweep.retries", options["retries"], 0)
    require_choice("sweep.fail_fast", options["fail_fast"], [False, True])
    require_choice("sweep.code", options["code"], ["frozen", "current"])
    require(isinstance(options["paired"], list), "sweep.paired must be a list of keys, such as [optimizer.lr,seed].")
    return options


def multirun(loader: ConfigLoader, master: DictConfig, lines: Sequence[str]) -> int:
    parsed = [parse(line) for line in lines]
    require(
        value_of(parsed, "hydra.run.dir") is None, "hydra.run.dir is for a single run. A sweep takes hydra.sweep.dir."
    )
    require(value_of(parsed, "hydra.sweep.subdir") is None, "A job's folder is named from its swept values.")
    directory, new = directories.choose(master.hydra.sweep)
    earlier = None
    if any(each.key_or_group == "resume" for each in parsed):
        directory, new = Path(str(value_of(parsed, "resume"))), False
        require(
            (directory / NAME).exists() and not any(each.is_sweep_override() for each in parsed),
            "With -m, resume takes one sweep and no swept values. To add values to a sweep, repeat its command "
            "with them and with hydra.sweep.dir=DIR.",
        )
        earlier = SweepFile.read(directory)
        searching = any(each.key_or_group.startswith(("hydra/sweeper", "hydra.sweeper")) for each in parsed)
        require(
            earlier.search is not None or not searching, f"{directory} is not a search, so it has no sweeper to set."
        )
        if earlier.search is not None:  # the sweeper makes the same choices again, and finds those jobs done
            lines = [*earlier.search, *(line for line in lines if not line.startswith("resume="))]
            master, earlier = loader.load_configuration(loader.name, lines, RunMode.MULTIRUN), None
        elif not any(each.key_or_group.startswith(("hydra/launcher", "hydra.launcher")) for each in parsed):
            with open_dict(master):
                master.hydra.launcher = (
                    OmegaConf.create(earlier.launcher) if earlier.launcher else master.hydra.launcher
                )
    options = _options(master, lines, earlier.options if earlier else {})
    compose = Composer(loader, master, lines)
    of_the_job = [line for line in lines if not parse(line).is_hydra_override()]
    submissions = None
    if earlier:
        submissions = [compose(of_the_job, entry.config, entry.swept) for entry in earlier.jobs]
    elif master.hydra.sweeper._target_ == _GRID:
        listed = [f"{key}={values}" for key, values in (master.hydra.sweeper.params or {}).items()]
        submissions = [compose(each) for each in expand([*listed, *of_the_job], options["paired"], loader)]

    if master.dry_run:
        require(submissions, "dry_run cannot list the jobs of a search, which depend on each other's results.")
        validate_all(submissions or [])
        from framework.cli.dry_run import dry_run

        return dry_run({label(swept): job for job, swept in submissions or []})
    require(not (directory / "environment.json").exists(), f"{directory} holds a single run, not a sweep.")
    existed = directory.exists() and not new
    directory = directories.claim(directory, new)
    try:
        with RunDir(directory).locked():
            return _sweep(Sweep(directory, master, options), compose, submissions, lines)
    finally:
        if not existed:
            directories.remove_if_unused(directory)


def _sweep(sweep: Sweep, compose: Composer, submissions: list[Submission] | None, lines: Sequence[str]) -> int:
    from framework.launch import plugins

    master = sweep.master
    master.hydra.sweep.dir = str(sweep.directory.absolute()).replace("${", r"\${")
    callbacks = Callbacks(master)
    callbacks.on_multirun_start(config=master, config_name=compose.loader.name)
    try:
        plugins.choose_launcher(sweep)
        if submissions is None:
            sweep.file.search = list(lines)
            plugins.search(sweep, compose, compose.loader, callbacks)
        else:
            sweep.submit(submissions)
    finally:
        sweep.discard_if_unused()
    callbacks.on_multirun_end(config=master, config_name=compose.loader.name)
    return sweep.conclude()
