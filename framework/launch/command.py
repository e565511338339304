"""What `python -m framework.run` does with its arguments."""

import os
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from framework.config.loader import Loader
from framework.config.overrides import parse, value_of
from framework.core.errors import require
from framework.launch.failures import Failure
from framework.launch.slurm import join_tasks


def command() -> int | Failure:
    parser = get_args_parser()
    args = parser.parse_intermixed_args()
    version.setbase("1.3")
    loader = Loader(args.config_name or "config", args.config_path, args.config_dir)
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


def _work(loader: Loader, lines: list[str], multirun: bool) -> int | Failure:
    join_tasks()
    master = loader.load_configuration(loader.name, lines, RunMode.MULTIRUN, validate_sweep_overrides=False)
    parsed = [parse(line) for line in lines]
    resumed = value_of(parsed, "resume")
    many = multirun or master.hydra.mode == RunMode.MULTIRUN or (resumed and Path(str(resumed), "sweep.json").exists())
    master.hydra.mode = RunMode.MULTIRUN if many else RunMode.RUN
    with loader.explained():
        loader.validate_sweep_overrides_legal(parsed, master.hydra.mode, from_shell=True)
    if many:
        alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
        require(alone, "A sweep starts its own ranks. Run it as one process, with ranks=N or hydra/launcher=slurm.")
        from framework.launch.multirun import multirun as work
    else:
        from framework.launch.single import run as work  # type: ignore[assignment]
    return work(loader, master, lines)
