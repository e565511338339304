"""What a sweep's scheduler needs from a place where jobs run."""

from collections.abc import Collection, Iterable
from typing import Protocol

from framework.config.job import Job
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.rundir.sweep import score
from framework.terminal.console import number


class Launcher(Protocol):
    """Starts, watches and stops jobs. Which job runs next, and what follows a failure, is up to the scheduler."""

    def start(self, waiting: Iterable[Job]) -> list[Job]:
        """Start as many of the jobs as there is room for, first ones first, and return those."""

    def poll(self) -> list[Result]:
        """Wait a while for jobs to end, and return the result of each that has ended since the last call."""

    def stop(self, jobs: Collection[Job]) -> None:
        """Ask these running jobs to save and end. `poll` gives their results, and the other jobs go on.

        Raises:
            RunError: This launcher cannot stop a job.
        """

    def detach(self) -> bool:
        """Leave the running jobs to go on without this command. Return False if they cannot, and must be stopped."""


def describe_ending(job: Job, result: Result, retrying: bool = False) -> str:
    """Say in one line how a job ended, with its score or the cause of its failure."""
    if result.status == "failed":
        status = "failed, trying again" if retrying else "failed"
        return f"{job.name} {status}: {result.reason} (see {RunDir(job.directory).log})"
    if result.paused:
        return f"{job.name} paused at step {result.step:,}"
    objective, value = score(result, job.settings)
    if result.finished and value is not None:
        return f"{job.name} {result.status}, {objective.metric} {number(value)}"
    return f"{job.name} {result.status}"
