"""Handing a sweep's jobs to one of Hydra's other launchers, such as joblib's."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from framework.config.job import Job
from framework.core.errors import RunError, describe, require
from framework.distributed.signals import interruption
from framework.launch import forking, snapshot


class _Placed:
    """Stands in for Hydra's config loader. The jobs are composed already, so it need only name their folders."""

    def load_sweep_config(self, master: DictConfig, overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master)
        with read_write(config):
            config.hydra.sweep.subdir = config.folder = overrides[0].partition("=")[2]
        return config


@dataclass
class _Work:
    """The task function. A launcher may use one worker for many jobs, so each job is forked from it."""

    master: DictConfig
    jobs: dict[str, tuple[int, Job]]
    options: Mapping[str, Any]
    code: snapshot.Frozen | None

    def __call__(self, config: DictConfig) -> None:
        number, job = self.jobs[config.folder]
        with interruption.listening():
            with forking.without_collection():
                forking.stay_forkable()
                from framework.launch.pool import run_jobs
                from framework.launch.slots import Slots
                from framework.rundir.environment import recorded_threads
            snapshot.use(self.code)
            slots, ranks = Slots([job], 1), job.settings["ranks"]
            share = int(os.environ.get("OMP_NUM_THREADS") or slots.cores)  # joblib tells each worker its share
            job.threads = job.threads or recorded_threads(job.directory, ranks) or max(1, share // ranks)
            run_jobs(self.master, [(number, job)], slots, self.options)


class Delegated:
    ranks = None

    def __init__(self, master: DictConfig, options: Mapping[str, Any]):
        self.master = master
        require(not options["fail_fast"], "sweep.fail_fast cannot work with this launcher, which cannot stop its jobs.")
        require(
            options["jobs"] is None,
            "sweep.jobs has no effect on this launcher. Use its own setting, such as hydra.launcher.n_jobs.",
        )

    def check(self, jobs: Sequence[Job]) -> None:
        """Any job will do."""

    def run(self, jobs: Sequence[tuple[int, Job]], options: Mapping[str, Any]) -> None:
        named = {job.directory.name: (n, replace(job, directory=job.directory.absolute())) for n, job in jobs}
        work = _Work(OmegaConf.masked_copy(self.master, ["hydra"]), named, options, snapshot.in_use())
        config: Any = OmegaConf.create({"hydra": self.master.hydra, "folder": ""})
        # These belong around the job itself, and not also around the worker that forks it.
        config.hydra.callbacks, config.hydra.job.chdir, config.hydra.output_subdir = {}, False, None
        context = HydraContext(config_loader=_Placed(), callbacks=Callbacks(config))  # type: ignore[arg-type]
        launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=work, config=config)
        try:
            with interruption.at_once():
                for returned in launcher.launch([[f"job={name}"] for name in named], jobs[0][0]):
                    if returned.status == JobStatus.FAILED:
                        raise returned._return_value
        except KeyboardInterrupt:
            pass
        except Exception as error:  # a job's own failure never gets here, so no job is to blame
            raise RunError(f"The launcher failed: {describe(error)}") from error
