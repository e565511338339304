"""What Hydra offers around a job: `HydraConfig`, its callbacks, `env_set` and `chdir`."""

from collections.abc import Callable
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from framework.config.job import Job
from framework.launch.failures import Failure


def around(master: DictConfig, job: Job, number: int | None, work: Callable[[Job], int | Failure]) -> int | Failure:
    """`master` is changed, so in a sweep this must run in the job's own process."""
    hydra = master.hydra
    with read_write(hydra):
        hydra.runtime.output_dir = str(job.directory.absolute())
        if number is not None:
            hydra.job.num, hydra.job.id = number, str(number)
    if not (hydra.callbacks or hydra.job.chdir or hydra.job.env_set or hydra.output_subdir):
        # Hydra's own way copies the config five times.
        HydraConfig.instance().cfg = master  # type: ignore[assignment]
        return work(job)
    config: Any = OmegaConf.create({**job.config, "hydra": hydra})
    job.directory, callbacks = job.directory.absolute(), Callbacks(config)
    if number is None:
        callbacks.on_run_start(config=config, config_name=hydra.job.config_name)
    context = HydraContext(config_loader=None, callbacks=callbacks)  # type: ignore[arg-type]
    returned = run_job(lambda _: work(job), config, "hydra.runtime.output_dir", None, context, configure_logging=False)
    if number is None:
        callbacks.on_run_end(config=config, config_name=hydra.job.config_name, job_return=returned)
    return returned.return_value
