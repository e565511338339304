"""Carrying out a job: in this process, or on ranks that it starts."""

import os

from framework.config.instantiate import instantiate
from framework.config.job import Job
from framework.core.errors import ConfigError
from framework.launch.failures import Failure


def launched_ranks() -> int | None:
    """The number of ranks, where torchrun or a cluster has started this process as one of them."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def execute_here(job: Job) -> int | Failure:
    """The exit status, or what went wrong."""
    try:
        runner = instantiate(job)
        work = {"train": runner.run, "evaluate": runner.evaluate, "predict": runner.write_predictions}
        return work[job.values()["mode"]]().exit_status
    except BaseException as error:  # the user's code may call sys.exit(0), which is no success
        return Failure.of(job.located(error) if isinstance(error, ConfigError) else error)


def execute(job: Job) -> int | Failure:
    ranks = job.values()["ranks"]
    if ranks == 1 or launched_ranks():
        return execute_here(job)
    from framework.launch.ranks import execute_on_ranks

    return execute_on_ranks(job, ranks, execute_here)
