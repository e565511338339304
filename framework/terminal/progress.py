"""Progress while training: a bar on a terminal, and plain lines elsewhere."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from framework.core.timeline import Timeline
from framework.terminal.console import FILE_ONLY, clock, console, listing, number

log = logging.getLogger(__name__)
_QUIET_SECONDS = 5  # between plain lines about training


class ProgressDisplay:
    """The bar reads the run's counters when it is drawn, so a step does nothing for it."""

    def __init__(self, timeline: Timeline, shown: bool):
        self.latest: Mapping[str, float] = {}
        self._said = -math.inf
        self.follow(timeline)
        self._live = Live(console=console, get_renderable=self._bar, refresh_per_second=4, transient=True)
        if shown and console.is_terminal:
            self._live.start()

    def follow(self, timeline: Timeline) -> None:
        self._start = (time.monotonic(), timeline.progress.examples, timeline.fraction)
        self.timeline = timeline

    def _status(self) -> str:
        began, examples, fraction = self._start
        progress, done = self.timeline.progress, self.timeline.fraction
        elapsed = max(time.monotonic() - began, 1e-9)
        parts = [f"step {progress.step:,} ({done:.0%})"]
        parts += [
            f"{label} {number(self.latest[key])}"
            for label, key in (("loss", "train/loss"), ("lr", "lr"))
            if key in self.latest
        ]
        rate = (progress.examples - examples) / elapsed
        parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} examples/s")
        if fraction < done < 1:
            parts.append(f"{clock(elapsed * (1 - done) / (done - fraction))} left")
        return "  ".join(parts)

    def _bar(self) -> Any:
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(1, self.timeline.fraction, width=20), Text(self._status(), no_wrap=True))
        return row

    def trained(self, values: Mapping[str, float]) -> None:
        self.latest = values
        if time.monotonic() - self._said >= _QUIET_SECONDS:
            self._said = time.monotonic()
            log.info("%s", self._status(), extra=FILE_ONLY if console.is_terminal else None)

    def evaluated(self, step: int, values: Mapping[str, float], best: bool) -> None:
        log.info("step %s  %s%s", f"{step:,}", listing(values), "  (best)" * best)

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()
