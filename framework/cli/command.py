"""Reading the arguments of `python -m framework.run`, and starting the single run or the sweep that they ask for."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from framework.cli.directories import choose_directory, create_directory
from framework.compat.hydra import BASIC_SWEEPER, HydraApp, HydraCallbacks, argument_parser
from framework.config.job import Job, compose_job
from framework.config.loader import ConfigLoader
from framework.config.overrides import parse, quoted, value_of
from framework.config.schema import SweepOptions
from framework.config.stored import reconcile, run_directory
from framework.config.tree import COMMAND_LINE
from framework.core.errors import ConfigError, require
from framework.launch.clusters import join_tasks
from framework.launch.failure import Failure
from framework.launch.processes import preload, stay_forkable, without_collection
from framework.rundir.directory import RunDir, SweepDir, checkpoint_step
from framework.rundir.result import Result
from framework.rundir.sweep import SweepFile
from framework.terminal.console import console, errors, summary


def run_command() -> int | Failure:
    """Do what `sys.argv` asks for. Return the exit status, or what went wrong."""
    parser = argument_parser()
    args, unknown = parser.parse_known_intermixed_args()
    if unknown:
        raise ConfigError(
            f"{unknown[0]} is not a flag. Settings are written key=value, such as optimizer.lr=0.1. See --help."
        )
    version.setbase("1.3")
    loader = ConfigLoader(args.config_name or "config", args.config_path, args.config_dir)
    hydra = HydraApp("run", loader)
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    require(not args.experimental_rerun, "To run a directory again, use resume=DIR.")
    if args.help:
        hydra.app_help(loader.name, parser, args)
    elif args.hydra_help:
        hydra.hydra_help(loader.name, parser, args)
    elif args.cfg:
        hydra.show_cfg(loader.name, args.overrides, args.cfg, args.package, args.resolve)
    elif args.shell_completion:
        hydra.shell_completion(loader.name, args.overrides)
    elif args.info:
        hydra.show_info(args.info, loader.name, args.overrides)
    else:
        return _run_or_sweep(loader, args.overrides, args.multirun)
    return 0


def _run_or_sweep(loader: ConfigLoader, overrides: list[str], multirun: bool) -> int | Failure:
    join_tasks()
    overrides = [_with_best_run_as_source(line) for line in overrides]
    parsed = [parse(line) for line in overrides]
    resumed = value_of(parsed, "resume")
    resumes_sweep = resumed is not None and SweepDir(Path(str(resumed))).exists()
    known_so_far = overrides
    if resumes_sweep:  # The sweeper's keys exist only once the search's stored overrides have been put in front.
        known_so_far = [line for line in overrides if not re.match(r"\W*hydra[./]sweeper[./]", line)]
    master = loader.load_configuration(loader.name, known_so_far, RunMode.MULTIRUN, validate_sweep_overrides=False)
    is_sweep = multirun or resumes_sweep or master.hydra.mode == RunMode.MULTIRUN
    master.hydra.mode = RunMode.MULTIRUN if is_sweep else RunMode.RUN
    with loader.explained():
        loader.validate_sweep_overrides_legal(parsed, master.hydra.mode, from_shell=True)
    return _run_sweep(loader, master, overrides) if is_sweep else _run_single(loader, master, overrides)


def _with_best_run_as_source(override: str) -> str:
    """Replace `source=SWEEP` by the sweep's best run. The config stores that run, so it cannot change later."""
    source = value_of([parse(override)], "source")
    if not isinstance(source, str) or not SweepDir(Path(source)).exists():
        return override
    from framework.report import best_run

    best = best_run(Path(source))
    if _is_rank0():
        console.print(f"The best run of {source} is {best.name}")
    return f"source={quoted(str(best))}"


def _is_rank0() -> bool:
    """Whether this process is alone, or the first of those that torchrun or a cluster has started."""
    return os.environ.get("RANK", "0") == "0"


def _run_single(loader: ConfigLoader, master: DictConfig, overrides: Sequence[str]) -> int | Failure:
    """Start or continue the run that the overrides describe. Return the exit status, or what went wrong."""
    job = compose_job(loader, master, overrides)
    parsed = [parse(line) for line in overrides]
    require(value_of(parsed, "hydra.sweep.dir") is None, "hydra.sweep.dir is for -m. A single run takes hydra.run.dir.")
    job.directory, is_new = choose_directory(master, "run")
    if job.command["resume"] is not None:
        resumed = Path(str(job.command["resume"]))
        directory = run_directory(resumed)
        require(
            not value_of(parsed, "hydra.run.dir") or job.directory.resolve() == directory.resolve(),
            "resume continues a run where it is. To go on elsewhere, copy its directory first.",
        )
        job.directory = directory
        job.rewind = None if resumed == directory else checkpoint_step(resumed)
        is_new = False
    if not is_new:
        RunDir(job.directory).require_usable()
        job.changes = reconcile(job.directory, job.settings, rewinding=job.rewind is not None)
        if job.changes.lines and _is_rank0():
            console.print("\n".join(job.changes.lines))
        if job.changes.finished:
            _show_finished(job, job.changes.finished)
            return 0
    return _start(job, master, is_new)


def _show_finished(job: Job, result: Result) -> None:
    message = "Already finished, so nothing was done."
    if job.changes.lines:
        from framework.config.instantiate import validate

        validate(job)  # One of the changes could be a misspelt key.
        message += " The changes were not stored."
    if _is_rank0():
        console.print(message)
        console.print(summary(result))


def _start(job: Job, master: DictConfig, is_new: bool) -> int | Failure:
    """Validate the job and run it. torch is loaded only now that there is work to do."""
    with without_collection():
        from framework.config.instantiate import validate
        from framework.launch.execute import execute, launched_ranks

    launched = launched_ranks()
    ranks = job.settings["ranks"]
    starts_ranks = not launched and ranks != 1
    if launched and job.origins.get("ranks") == COMMAND_LINE:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", launched))
        require(ranks in (1, here), f"ranks={ranks}, but the launcher has started {here} on this machine.")
    if starts_ranks:
        stay_forkable()
    validate(job, launched)
    if job.settings["mode"] != "train" and not job.settings.get("source") and _is_rank0():
        errors.print(
            "Warning: No source is set, so this uses the model as it is made. Add source=DIR for a run's weights.",
            style="yellow",
        )
    if job.command["dry_run"]:
        from framework.cli.dry_run import dry_run

        dry_run({str(job.settings["experiment"]): job})
        return 0
    if starts_ranks:
        preload(job.settings)

    if is_new and launched and launched > 1:
        return _execute_in_rank0s_directory(job, master)
    existed = job.directory.exists() and not is_new
    if is_new:
        job.directory = create_directory(job.directory)
    outcome = execute(job, master)
    if isinstance(outcome, Failure) and not existed and not launched:
        RunDir(job.directory).remove_if_unused()
    return outcome


def _execute_in_rank0s_directory(job: Job, master: DictConfig) -> int | Failure:
    """Each rank has read the clock for itself, so the ranks' names for a new directory may differ."""
    from framework.distributed.world import World, choose_device, connect
    from framework.launch.execute import execute
    from framework.parallel import DDP

    values = job.values()
    device = choose_device(str(values["device"]))
    timeout = DDP(timeout=values["parallel"].get("timeout", DDP.timeout)).seconds
    # The run uses this default group too. To form it again, a rank might reach the store that rank 0 is closing.
    world = World(device, timeout, owns_default_group=connect(device, timeout))
    job.directory = world.broadcast_from_rank0(lambda: create_directory(job.directory))
    outcome = execute(job, master)
    if not isinstance(outcome, Failure):  # After a failure, closing could wait for ranks that never come.
        world.close()
    return outcome


def _run_sweep(loader: ConfigLoader, master: DictConfig, overrides: list[str]) -> int:
    """Start, extend or continue the sweep that the overrides describe, and return the exit status."""
    from framework.sweep.jobs import Composer, label, validate_all
    from framework.sweep.search import search
    from framework.sweep.sweep import Sweep

    require(
        int(os.environ.get("WORLD_SIZE", 1)) == 1,
        "A sweep starts its own ranks. Run it as one process, with ranks=N or hydra/launcher=slurm.",
    )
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
        if not jobs:
            raise ConfigError("dry_run cannot list the jobs of a search, which depend on each other's results.")
        validate_all(jobs)
        from framework.cli.dry_run import dry_run

        dry_run({label(job.swept): job for job in jobs})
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
                    sweep.assign_folders(jobs)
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
