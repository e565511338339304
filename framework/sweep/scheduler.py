"""The loop that takes a sweep's jobs from the queue to their results, whatever launcher runs them."""

import time
from collections import Counter, OrderedDict
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table

from framework.config.job import Job
from framework.distributed.signals import interruption
from framework.launch.launcher import Launcher, describe_ending
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import clock, number

_COLUMNS = ("step", "train/loss", "val/loss")
_MOST_ROWS = 16
_REDRAW_SECONDS = 0.2


class SweepProgress:
    """Prints a line for each job that ends. With `table`, a terminal also gets a live table of those that run.

    `only_retries` is for a launcher that says itself how each job ends.
    """

    def __init__(self, table: bool = False, only_retries: bool = False):
        self.total = 0  # the jobs submitted; one that is submitted again counts again
        self._only_retries = only_retries
        self._started_at: dict[Path, float] = {}  # for each running job, by directory
        self._ended: Counter[str] = Counter()  # by status
        self._drawn_at = 0.0
        # Jobs are forked from this process, so the table has no thread, and a console that the jobs do not use.
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        if table and self._console.is_terminal:
            self._live.start()

    def started(self, job: Job) -> None:
        """Add a job to the table."""
        self._started_at[job.directory] = time.monotonic()

    def ended(self, job: Job, result: Result, retrying: bool) -> None:
        """Take a job off the table, and print how it ended."""
        del self._started_at[job.directory]
        if not retrying:
            self._ended["paused" if result.paused else result.status] += 1
        if retrying or not self._only_retries:
            line = f"[{self._ended.total()}/{self.total}] {describe_ending(job, result, retrying)}"
            self._console.print(line, style="red" if result.status == "failed" else None, soft_wrap=True)

    def stopping(self) -> None:
        """Say that the sweep is ending early."""
        self._console.print(f"Stopping: no more jobs start, and the {len(self._started_at)} running will save.")

    def refresh(self) -> None:
        """Draw the table again, unless it was drawn a moment ago."""
        now = time.monotonic()
        if not self._live.is_started or now - self._drawn_at < _REDRAW_SECONDS:
            return
        running = len(self._started_at)
        counts = {"running": running, "waiting": self.total - self._ended.total() - running, **self._ended}
        caption = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        table = Table("job", *_COLUMNS, "time", box=None, caption=caption, caption_justify="left")
        for directory, started_at in list(self._started_at.items())[:_MOST_ROWS]:
            values = RunDir(directory).metrics.recent_values()
            cells = [number(values[name]) if name in values else "" for name in _COLUMNS]
            table.add_row(directory.name, *cells, clock(now - started_at))
        self._live.update(table, refresh=True)
        self._drawn_at = now

    def close(self) -> None:
        """Remove the table from the terminal."""
        self._live.stop()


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
    """

    def __init__(self, launcher: Launcher, progress: SweepProgress, retries: int = 0, fail_fast: bool = False):
        self.running: dict[str, Job] = {}  # the jobs that the launcher has, by name
        self.results: dict[str, Result] = {}  # how each job's latest start ended, by name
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
        if job.name in self._waiting or job.name in self.running:
            raise ValueError(f"The job {job.name} is already waiting or running.")
        job.pause_at = pause_at
        self._waiting[job.name] = job
        self._retries_left[job.name] = self._retries
        self.results.pop(job.name, None)
        self._progress.total += 1

    def stop(self, job: Job) -> None:
        """Have one job save and end, or take it off the queue if it has not started. See `Launcher.stop`."""
        if job.name in self.running:
            self._launcher.stop([job])
            self._retries_left[job.name] = 0
        elif self._waiting.pop(job.name, None):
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
            for job in self._launcher.start(self._waiting.values()):
                self.running[job.name] = self._waiting.pop(job.name)
                self._progress.started(job)
        results = self._launcher.poll() if self.running else []
        for result in results:
            self._note_end(self.running.pop(result.directory.name), result)
        final = [result for result in results if result.directory.name not in self._waiting]
        if self._fail_fast and any(result.status == "failed" for result in final):
            self._halt()
        self._progress.refresh()
        return final

    def _note_end(self, job: Job, result: Result) -> None:
        """Keep the result, and put a failed job that has a retry left at the head of the queue."""
        self.results[job.name] = result
        sweep_is_ending = self._halted or interruption.reason
        retrying = result.status == "failed" and self._retries_left[job.name] > 0 and not sweep_is_ending
        if retrying:
            self._retries_left[job.name] -= 1
            self._waiting[job.name] = job
            self._waiting.move_to_end(job.name, last=False)
        self._progress.ended(job, result, retrying)

    def _halt(self) -> None:
        if self.running and not self._halted:
            self._launcher.stop(list(self.running.values()))
            self._progress.stopping()
        self._halted = True
