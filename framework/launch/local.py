"""The default launcher, which runs a sweep's jobs side by side on this machine, each in a fresh process."""

import os
import signal
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

import torch
from omegaconf import DictConfig

from framework.config.job import Job
from framework.core.errors import EXIT_STATUS, require
from framework.distributed.signals import describe_exit, interruption
from framework.launch.execute import execute
from framework.launch.failure import Failure
from framework.launch.processes import Child, wait_for_any
from framework.rundir.directory import RunDir
from framework.rundir.environment import usable_cores
from framework.rundir.result import Result
from framework.terminal.console import console, errors

_POLL_SECONDS = 0.25  # the longest wait; a job's end cuts it short


@dataclass
class _RunningJob:
    directory: RunDir
    gpus: list[str]
    child: Child


class LocalLauncher:
    """The `Launcher` for `hydra/launcher=fork`. It shares this machine's cores and GPUs among `jobs`.

    `wanted` says how many run at once. By default that is as many as give each rank a GPU, or without GPUs a core.
    """

    def __init__(self, master: DictConfig, jobs: Sequence[Job], wanted: int | None):
        gpu_count = torch.cuda.device_count() if any(job.settings["device"] != "cpu" for job in jobs) else 0
        most_ranks = max(job.settings["ranks"] for job in jobs)
        require(
            not gpu_count or most_ranks <= gpu_count,
            f"A job has {most_ranks} ranks, but only {gpu_count} GPUs are visible.",
        )
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = visible.split(",")[:gpu_count] if visible else list(map(str, range(gpu_count)))
        self._cores = usable_cores()
        self._master = master
        self._running: dict[str, _RunningJob] = {}
        self.at_once = min(len(jobs), wanted or max(1, (gpu_count or self._cores) // most_ranks))

    def threads(self, job: Job) -> int:
        """The number of threads for each rank of the job."""
        return max(1, self._cores // (self.at_once * job.settings["ranks"]))

    def start(self, waiting: Iterable[Job]) -> list[Job]:
        started = []
        for job in waiting:
            if len(self._running) >= self.at_once or interruption.reason:
                break
            in_use = [gpu for other in self._running.values() for gpu in other.gpus]
            least_busy = sorted(self._gpus, key=in_use.count)[: job.settings["ranks"]]
            child = Child(partial(_run_job, job, self._master, least_busy))
            self._running[job.name] = _RunningJob(RunDir(job.directory), least_busy, child)
            started.append(job)
        return started

    def poll(self) -> list[Result]:
        wait_for_any((job.child for job in self._running.values()), _POLL_SECONDS)
        results = []
        for name, job in list(self._running.items()):
            if job.child.exit_code is not None:
                del self._running[name]
                results.append(_record_exit(job.directory, job.child.exit_code, job.child.message))
        return results

    def stop(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            self._running[job.name].child.send_signal(signal.SIGUSR1)

    def detach(self) -> bool:
        return False


def _run_job(job: Job, master: DictConfig, gpus: list[str], parent: Connection) -> int:
    """Run a job in its own process, with its output in its directory."""
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    with suppress(OSError):  # The run cannot write there either, and says so.
        job.directory.mkdir(exist_ok=True)
        with RunDir(job.directory).output.open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
    console.no_color = True
    errors.no_color = True
    outcome = execute(job, master)
    if isinstance(outcome, int):
        return outcome
    parent.send(outcome)  # This arrives even if the disk is too full for a result.
    outcome.show()
    return outcome.exit_status


def _record_exit(run: RunDir, exit_code: int, failure: Failure | None) -> Result:
    if failure:
        return failure.record(run.path)
    status = "interrupted" if exit_code == EXIT_STATUS["interrupted"] else "failed"
    fitting = [each for each, code in EXIT_STATUS.items() if code == exit_code]
    return run.record_ending(status, f"The job {describe_exit(exit_code)}.", unless=fitting)
