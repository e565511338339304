"""Jobs whose ranks a cluster has started."""

import os
from collections.abc import Callable

from framework.distributed.signals import interruption


def join_tasks() -> None:
    """Describe the tasks of a Slurm step as ranks, in the variables that torchrun would set."""
    if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) < 2:
        return


def as_task(work: Callable[[], int]) -> None:
    """Carry out a job in a process that another launcher has started."""
    join_tasks()
    with interruption.listening():
        work()
