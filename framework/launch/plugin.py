"""Handing a sweep's jobs to one of Hydra's other launchers, such as joblib's."""

import copy
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from framework.compat.hydra import HydraCallbacks, raise_if_failed
from framework.config.job import Job
from framework.core.errors import RunError, describe_error
from framework.distributed.signals import interruption
from framework.launch import frozen_code
from framework.launch.launcher import describe_ending
from framework.launch.processes import stay_forkable, without_collection
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import console


class PluginLauncher:
    """The `Launcher` for any other choice of `hydra/launcher`.

    A Hydra launcher takes a batch of jobs and returns when all have ended. So `start` only collects the jobs, `poll`
    runs them, and none can be stopped.
    """

    def __init__(self, master: DictConfig):
        self._master = master
        self._batch: list[Job] = []

    def start(self, waiting: Iterable[Job]) -> list[Job]:
        jobs = list(waiting)
        self._batch += jobs
        return jobs

    def poll(self) -> list[Result]:
        jobs = self._batch
        self._batch = []
        try:
            with interruption.at_once():
                return self._launch(jobs)
        except KeyboardInterrupt:  # The plugin has killed its workers, so only the directories know how far they got.
            results = [RunDir(job.directory).outcome() for job in jobs]
            for result in results:
                if not result.finished and result.status != "failed":
                    result.status = "interrupted"
            return results
        except Exception as error:  # A job's own failure never gets here, so no job is to blame.
            raise RunError(f"The launcher failed: {describe_error(error)}") from error

    def stop(self, jobs: Collection[Job]) -> None:
        raise RunError(
            f"{self._master.hydra.launcher['_target_']} cannot stop a job. "
            "Use hydra/launcher=fork or hydra/launcher=slurm."
        )

    def detach(self) -> bool:
        return False

    def _launch(self, jobs: list[Job]) -> list[Result]:
        by_folder = {job.name: replace(job, directory=job.directory.absolute()) for job in jobs}
        worker = _Worker(by_folder, OmegaConf.masked_copy(self._master, ["hydra"]), frozen_code.in_use())
        config: Any = OmegaConf.create({"hydra": self._master.hydra, "folder": ""})
        # These belong around the job itself, and not also around the worker that forks it.
        config.hydra.callbacks = {}
        config.hydra.job.chdir = False
        config.hydra.output_subdir = None
        context = HydraContext(config_loader=_FolderLoader(), callbacks=HydraCallbacks(config))  # type: ignore[arg-type]
        plugin = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=worker, config=config)
        results = []
        for returned in plugin.launch([[f"job={folder}"] for folder in by_folder], jobs[0].number or 0):
            raise_if_failed(returned)
            results.append(returned.return_value)
        return results


class _FolderLoader:
    """Stands in for Hydra's config loader. The jobs are composed already, so a config need only name its folder."""

    def load_sweep_config(self, master: DictConfig, overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master)
        with read_write(config):
            config.folder = overrides[0].removeprefix("job=")
            config.hydra.sweep.subdir = config.folder
        return config


@dataclass
class _Worker:
    """The plugin's task function. The plugin may use one process for many jobs, so each job is forked from it."""

    jobs: dict[str, Job]
    master: DictConfig
    code: frozen_code.FrozenCode | None

    def __call__(self, config: DictConfig) -> Result:
        job = self.jobs[config.folder]
        with interruption.listening():
            with without_collection():
                stay_forkable()
                from framework.launch.local import LocalLauncher
                from framework.rundir.environment import recorded_threads, usable_cores
            frozen_code.use(self.code)
            ranks = job.settings["ranks"]
            cores = int(os.environ.get("OMP_NUM_THREADS") or usable_cores())  # joblib tells each worker its share.
            job.threads = job.threads or recorded_threads(job.directory, ranks) or max(1, cores // ranks)

            launcher = LocalLauncher(self.master, [job], 1)
            if not launcher.start([job]):
                return Result(job.directory, "interrupted", reason=interruption.reason)
            while not (results := launcher.poll()):
                if interruption.reason:
                    launcher.stop([job])
        console.print(describe_ending(job, results[0]))  # The scheduler hears of it only when the whole batch ends.
        return results[0]
