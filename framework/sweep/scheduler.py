"""The loop that takes a sweep's jobs from the queue to their results, whatever launcher runs them."""

from collections import OrderedDict

from framework.config.job import Job
from framework.distributed.signals import interruption
from framework.launch.launcher import Launcher
from framework.rundir.result import Result
from framework.sweep.progress import SweepProgress


class SweepScheduler:
    """Owns the queue, and decides what follows a failure or a signal.

    `run` takes the submitted jobs to their ends. A policy that decides as results arrive calls `advance` in a loop of
    its own, and may submit and stop jobs between the calls:

        for job in jobs:
            scheduler.submit(job, pause_at=100)
        scheduler.run()
        scheduler.submit(best_job)  # It goes on from step 100.
        scheduler.run()

    Args:
        launcher: Runs the jobs.
        progress: Shows them.
        retries: How often a submitted job is continued after it fails.
        fail_fast: Whether a failure with no retry left stops all other jobs.

    Attributes:
        running: The jobs that the launcher has, by the names of their folders.
        results: How each job's latest start ended, by the same names.
    """

    def __init__(self, launcher: Launcher, progress: SweepProgress, retries: int = 0, fail_fast: bool = False):
        self.running: dict[str, Job] = {}
        self.results: dict[str, Result] = {}
        self._launcher = launcher
        self._progress = progress
        self._retries = retries
        self._fail_fast = fail_fast
        self._waiting: OrderedDict[str, Job] = OrderedDict()
        self._retries_left: dict[str, int] = {}
        self._halted = False  # No more jobs start, and the running ones have been asked to stop.
        self._detached = False  # The running jobs were left to a cluster.

    @property
    def busy(self) -> bool:
        """Whether any job is still to be started or waited for."""
        return not self._detached and bool(self.running or (self._waiting and not self._halted))

    def submit(self, job: Job, pause_at: int | None = None) -> None:
        """Queue a job. One that was paused or stopped goes on from its checkpoint.

        With `pause_at`, the job saves after that step and ends with a result that is `paused`, which is no failure.
        """
        name = job.directory.name
        if name in self._waiting or name in self.running:
            raise ValueError(f"The job {name} is already waiting or running.")
        job.pause_at = pause_at
        self._waiting[name] = job
        self._retries_left[name] = self._retries
        self.results.pop(name, None)
        self._progress.total += 1

    def stop(self, job: Job) -> None:
        """Have one job save and end, or take it off the queue if it has not started. The others go on.

        Raises:
            RunError: The job is running, and the launcher cannot stop it.
        """
        name = job.directory.name
        if name in self.running:
            self._launcher.stop([job])
            self._retries_left[name] = 0
        elif name in self._waiting:
            del self._waiting[name]
            self._progress.total -= 1

    def run(self) -> None:
        """Run until every job has ended, or until a signal or `fail_fast` has ended the sweep."""
        while self.busy:
            self.advance()

    def advance(self) -> list[Result]:
        """Start the jobs that there is room for, and wait a while. Return the results of jobs that ended for good."""
        if interruption.reason:
            if self._launcher.detach():
                self._detached = True
                return []
            self._halt()
        if self._waiting and not self._halted:
            self._start_jobs()
        results = self._launcher.poll() if self.running else []
        final = []
        for result in results:
            retrying = self._should_retry(result)
            self._note_end(result, retrying)
            if not retrying:
                final.append(result)
        if self._fail_fast and any(result.status == "failed" for result in final):
            self._halt()
        self._progress.refresh()
        return final

    def _start_jobs(self) -> None:
        for job in self._launcher.start(self._waiting.values()):
            self.running[job.directory.name] = self._waiting.pop(job.directory.name)
            self._progress.started(job)

    def _should_retry(self, result: Result) -> bool:
        ending = self._halted or interruption.reason
        return result.status == "failed" and self._retries_left[result.directory.name] > 0 and not ending

    def _note_end(self, result: Result, retrying: bool) -> None:
        name = result.directory.name
        job = self.running.pop(name)
        self.results[name] = result
        if retrying:
            self._retries_left[name] -= 1
            self._waiting[name] = job
            self._waiting.move_to_end(name, last=False)
        self._progress.ended(job, result, retrying)

    def _halt(self) -> None:
        if self.running and not self._halted:
            self._launcher.stop(list(self.running.values()))
            self._progress.stopping()
        self._halted = True
