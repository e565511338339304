"""Showing a sweep's jobs: a line for each that ends, and on a terminal a live table of those that run."""

import time
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table

from framework.config.job import Job
from framework.launch.launcher import describe_ending
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import clock, number

_COLUMNS = ("step", "train/loss", "val/loss")
_MOST_ROWS = 16
_REDRAW_SECONDS = 0.2


class SweepProgress:
    """What the scheduler shows.

    Args:
        table: Whether a terminal gets the live table.
        only_retries: Print no other lines, because the launcher says itself how each job ends.

    Attributes:
        total: The number of jobs that have been submitted. A job counts again when it is submitted again.
    """

    def __init__(self, table: bool = False, only_retries: bool = False):
        self.total = 0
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
        if self._live.is_started:
            self._live.stop()
