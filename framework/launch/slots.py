"""Sharing this machine's cores and GPUs among jobs."""

import os
from collections.abc import Sequence

import torch

from framework.config.job import Job
from framework.core.errors import require
from framework.rundir.environment import usable_cores


class Slots:
    """By default a job gets a GPU for each of its ranks, or on a CPU at least a core for each."""

    def __init__(self, jobs: Sequence[Job], wanted: int | None):
        on_gpus = any(job.settings["device"] != "cpu" for job in jobs)
        count = torch.cuda.device_count() if on_gpus else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.load = dict.fromkeys(visible.split(",")[:count] if visible else map(str, range(count)), 0)
        self.cores, widest = usable_cores(), max(job.settings["ranks"] for job in jobs)
        require(not count or widest <= count, f"A job has {widest} ranks, but only {count} GPUs are visible.")
        self.at_once = min(len(jobs), wanted or max(1, (count or self.cores) // widest))

    def threads(self, job: Job) -> int:
        return max(1, self.cores // (self.at_once * job.settings["ranks"]))

    def take(self, job: Job) -> list[str]:
        """The least busy GPUs."""
        gpus = sorted(self.load, key=self.load.__getitem__)[: job.settings["ranks"]]
        for gpu in gpus:
            self.load[gpu] += 1
        return gpus

    def release(self, gpus: Sequence[str]) -> None:
        for gpu in gpus:
            self.load[gpu] -= 1
