"""Reading the arguments of `python -m framework.run`, and choosing between help, a single run and a sweep."""

import os
import re
from pathlib import Path

from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from framework.cli.single import is_rank0, run_single
from framework.compat.hydra import HydraApp, argument_parser
from framework.config.loader import ConfigLoader
from framework.config.overrides import parse, quoted, value_of
from framework.core.errors import ConfigError, require
from framework.launch.clusters import join_tasks
from framework.launch.failure import Failure
from framework.rundir.directory import SweepDir
from framework.terminal.console import console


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
    if not is_sweep:
        return run_single(loader, master, overrides)

    require(
        int(os.environ.get("WORLD_SIZE", 1)) == 1,
        "A sweep starts its own ranks. Run it as one process, with ranks=N or hydra/launcher=slurm.",
    )
    from framework.cli.multirun import run_sweep

    return run_sweep(loader, master, overrides)


def _with_best_run_as_source(override: str) -> str:
    """Replace `source=SWEEP` by the sweep's best run. The config stores that run, so it cannot change later."""
    source = value_of([parse(override)], "source")
    if not isinstance(source, str) or not SweepDir(Path(source)).exists():
        return override
    from framework.report import best_run

    best = best_run(Path(source))
    if is_rank0():
        console.print(f"The best run of {source} is {best.name}")
    return f"source={quoted(str(best))}"
