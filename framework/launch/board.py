"""A sweep's jobs as they run: a live table on a terminal, and a line for each that ends."""

import json
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table

from framework.rundir.result import Result
from framework.rundir.sweep import score
from framework.terminal.console import clock, number

_TAIL = 2**14
_MOST_ROWS = 16


class Board:
    def __init__(self, total: int):
        self.total, self.running, self.counts = total, dict[Path, float](), Counter[str]()
        # A console of its own and no thread, because jobs are forked from this process.
        self.console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._drawn = 0.0
        if self.console.is_terminal:
            self._live.start()

    def started(self, directory: Path) -> None:
        self.running[directory] = time.monotonic()

    def ended(self, result: Result, settings: Mapping[str, Any], again: bool) -> None:
        self.running.pop(result.directory)
        self.counts[result.status] += not again
        line = f"[{self.counts.total()}/{self.total}] {result.directory.name} {result.status}"
        if result.finished:
            objective, value = score(result, settings)
            line += f", {objective.metric} {number(value)}" * (value is not None)
        elif result.status == "failed":
            line += f"{', trying again' * again}: {result.reason} (see {result.directory / 'run.log'})"
        self.console.print(line, style="red" if result.status == "failed" else None, soft_wrap=True)

    def refresh(self) -> None:
        now = time.monotonic()
        if not self._live.is_started or now - self._drawn < 0.2:
            return
        waiting = self.total - self.counts.total() - len(self.running)
        counts = {"running": len(self.running), "waiting": waiting, **self.counts}
        caption = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        table = Table(
            "job", "step", "train/loss", "val/loss", "time", box=None, caption=caption, caption_justify="left"
        )
        for directory, began in list(self.running.items())[:_MOST_ROWS]:
            latest = _latest(directory)
            cells = [number(latest[key]) if key in latest else "" for key in ("step", "train/loss", "val/loss")]
            table.add_row(directory.name, *cells, clock(now - began))
        self._live.update(table, refresh=True)
        self._drawn = now

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()


def _latest(directory: Path) -> dict[str, Any]:
    latest: dict[str, Any] = {}
    with suppress(OSError), (directory / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
        for line in file:
            if line.startswith(b'{"step"') and line.endswith(b"\n"):
                latest |= json.loads(line)
    return latest
