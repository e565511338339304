"""What `python -m framework.run` does with its arguments."""

import os
import re
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from framework.config.loader import ConfigLoader
from framework.config.overrides import parse, quoted, value_of
from framework.core.errors import require
from framework.launch.failures import Failure
from framework.launch.slurm import join_tasks
from framework.terminal.console import console


def command() -> int | Failure:
    parser = get_args_parser()
    args, unknown = parser.parse_known_intermixed_args()
    require(
        not unknown,
        f"{' '.join(unknown[:1])} is not a flag. Settings are written key=value, such as optimizer.lr=0.1. See --help.",
    )
    version.setbase("1.3")
    loader = ConfigLoader(args.config_name or "config", args.config_path, args.config_dir)
    hydra, name, lines = Hydra("run", loader), loader.name, args.overrides
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    require(not args.experimental_rerun, "To run a directory again, use resume=DIR.")
    if args.help:
        hydra.app_help(name, parser, args)
    elif args.hydra_help:
        hydra.hydra_help(name, parser, args)
    elif args.cfg:
        hydra.show_cfg(name, lines, args.cfg, args.package, args.resolve)
    elif args.shell_completion:
        hydra.shell_completion(name, lines)
    elif args.info:
        hydra.show_info(args.info, name, lines)
    else:
        return _work(loader, lines, args.multirun)
    return 0


def _without_sweep(line: str) -> str:
    """A sweep as the source stands for its best run. That is the one stored, so that it cannot change later."""
    source = value_of([parse(line)], "source")
    if not isinstance(source, str) or not Path(source, "sweep.json").exists():
        return line
    from framework.report import best_run

    best = best_run(Path(source))
    if os.environ.get("RANK", "0") == "0":
        console.print(f"The best run of {source} is {best.name}")
    return f"source={quoted(str(best))}"


def _work(loader: ConfigLoader, lines: list[str], multirun: bool) -> int | Failure:
    join_tasks()
    lines = [_without_sweep(line) for line in lines]
    parsed = [parse(line) for line in lines]
    resumed = value_of(parsed, "resume")
    of_a_sweep = resumed is not None and Path(str(resumed), "sweep.json").exists()
    # A search's keys exist only once multirun has put its stored command in front.
    early = [line for line in lines if not (of_a_sweep and re.match(r"\W*hydra[./]sweeper[./]", line))]
    master = loader.load_configuration(loader.name, early, RunMode.MULTIRUN, validate_sweep_overrides=False)
    many = multirun or master.hydra.mode == RunMode.MULTIRUN or of_a_sweep
    master.hydra.mode = RunMode.MULTIRUN if many else RunMode.RUN
    with loader.explained():
        loader.validate_sweep_overrides_legal(parsed, master.hydra.mode, from_shell=True)
    if many:
        alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        require(alone, "A sweep starts its own ranks. Run it as one process, with ranks=N or hydra/launcher=slurm.")
        from framework.cli.multirun import multirun as work
    else:
        from framework.cli.single import run as work  # type: ignore[assignment]
    return work(loader, master, lines)
