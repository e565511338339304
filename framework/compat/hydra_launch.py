"""Private names of Hydra that the command line and the launchers need.

Hydra's only public entry point is `@hydra.main`, which composes the config, makes the directory and runs the jobs in
its own way. The framework does those itself, and keeps Hydra's flags, callbacks and plugins through the names here.
"""

from argparse import ArgumentParser

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn, JobStatus

# Calls the entries of `hydra.callbacks`. Hydra's public `HydraContext` and `run_job` need one.
HydraCallbacks = Callbacks
# The `_target_` of Hydra's default sweeper.
BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"


def argument_parser() -> ArgumentParser:
    """Make the parser of Hydra's flags, such as `-m` and `--cfg`."""
    return get_args_parser()


def hydra_app(name: str, loader: ConfigLoader) -> Hydra:
    """Make the object that answers `--help`, `--cfg`, `--info` and shell completion from the loader's configs."""
    return Hydra(name, loader)


def raise_if_failed(returned: JobReturn) -> None:
    """Raise the exception of a task function that failed. The public `return_value` would also print a notice."""
    if returned.status == JobStatus.FAILED:
        raise returned._return_value
