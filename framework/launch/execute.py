"""Running one job, in this process or on ranks that it starts."""

import os
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from framework.compat.hydra import HydraCallbacks
from framework.config.instantiate import instantiate
from framework.config.job import Job
from framework.core.errors import ConfigError
from framework.launch.failure import Failure
from framework.launch.ranks import run_on_ranks


def launched_ranks() -> int | None:
    """The number of ranks, if torchrun or a cluster has started this process as one of them."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def execute(job: Job, master: DictConfig) -> int | Failure:
    """Run a job with what Hydra offers around one: `HydraConfig`, its callbacks, `env_set` and `chdir`.

    Args:
        job: The job, with its directory chosen.
        master: The command's config with its `hydra` node. It is changed, so a sweep must call this in the job's own
            process.

    Returns:
        The exit status, or what went wrong.
    """
    hydra = master.hydra
    in_sweep = job.number is not None
    with read_write(hydra):
        hydra.runtime.output_dir = str(job.directory.absolute())
        if in_sweep:
            hydra.job.num = job.number
            hydra.job.id = str(job.number)
    if not (hydra.callbacks or hydra.job.chdir or hydra.job.env_set or hydra.output_subdir):
        # Only HydraConfig is needed, and Hydra's `run_job` would copy the config five times to set it.
        HydraConfig.instance().cfg = master  # type: ignore[assignment]
        return _run(job)

    job.directory = job.directory.absolute()
    config: Any = OmegaConf.create({**job.config, "hydra": hydra})
    callbacks = HydraCallbacks(config)
    if not in_sweep:
        callbacks.on_run_start(config=config, config_name=hydra.job.config_name)
    context = HydraContext(config_loader=None, callbacks=callbacks)  # type: ignore[arg-type]
    returned = run_job(lambda _: _run(job), config, "hydra.runtime.output_dir", None, context, configure_logging=False)
    if not in_sweep:
        callbacks.on_run_end(config=config, config_name=hydra.job.config_name, job_return=returned)
    return returned.return_value


def _run(job: Job) -> int | Failure:
    ranks = job.values()["ranks"]
    if ranks == 1 or launched_ranks():
        return _run_here(job)
    return run_on_ranks(_run_here, job, ranks)


def _run_here(job: Job) -> int | Failure:
    try:
        runner = instantiate(job)
        mode = job.values()["mode"]
        if mode == "evaluate":
            return runner.evaluate().exit_status
        if mode == "predict":
            return runner.write_predictions().exit_status
        return runner.run(pause_at=job.pause_at).exit_status
    except BaseException as error:  # The user's code may call sys.exit(0), which is no success.
        return Failure.of(job.located(error) if isinstance(error, ConfigError) else error)
