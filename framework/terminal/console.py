"""The terminal and run.log. Users' text is never read as markup."""

import logging
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

from framework.core.secrets import scrub
from framework.rundir.directory import RunDir
from framework.rundir.result import Result

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

FILE_ONLY = {"file_only": True}  # As `extra`, it keeps a message off the terminal.


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        if record.levelno >= logging.WARNING:
            errors.print(scrub(f"Warning: {self.format(record)}"), style="yellow")
        else:
            console.print(scrub(self.format(record)))


class _ToFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, the write that matters fails too, and says so without a traceback."""
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


class _Scrubbed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return scrub(super().format(record))


@contextmanager
def logging_to(log_file: Path | None) -> Iterator[None]:
    """Send the framework's and the experiment's messages to the terminal and a file, or with None nowhere."""
    handlers: list[logging.Handler] = [logging.NullHandler()]
    if log_file:
        to_file = _ToFile(log_file, encoding="utf-8", delay=True)
        to_file.setFormatter(_Scrubbed("%(asctime)s %(levelname)s %(message)s"))
        handlers = [_ToTerminal(), to_file]
    loggers = [logging.getLogger(name) for name in ("framework", "experiments")]
    before = [(logger.handlers, logger.propagate, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers = [*logger.handlers, *handlers]
        logger.propagate = False
        logger.setLevel(logger.level or logging.INFO)
    try:
        yield
    finally:
        for logger, (own_handlers, propagate, level) in zip(loggers, before):
            logger.handlers = own_handlers
            logger.propagate = propagate
            logger.setLevel(level)
        for handler in handlers:
            with suppress(OSError):  # On a full disk, this would hide the error that ended the run.
                handler.close()


def number(value: float | None) -> str:
    """A metric in a few digits. None is how a value that is not finite comes back from JSON."""
    if value is None:
        return "nan"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def listing(values: Mapping[str, float]) -> str:
    """Metrics with their names, on one line."""
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def clock(seconds: float) -> str:
    """A length of time, such as `12.5 s` or `1:02:03`."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f} s" if seconds < 60 else f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def aligned(rows: Mapping[str, str]) -> str:
    """Labels and texts as two indented columns."""
    width = max(map(len, rows))
    return "\n".join(f"  {label:<{width}}  {text}" for label, text in rows.items())


def summary(result: Result) -> str:
    """The lines that close a run: how it ended, its scores, and how to continue it."""
    title = f"{result.status.capitalize()} at step {result.step:,}" if result.step else result.status.capitalize()
    title += f" after {clock(result.seconds)}"
    if result.reason:
        title += f": {result.reason}"
    rows = {
        name: number(value)
        for name, value in result.metrics.items()
        if name.startswith(("train/loss", "val/", "test/"))
    }
    if result.skipped:
        rows["skipped"] = f"{result.skipped:,} of {result.skipped + result.updates:,} updates"
    if best := result.best:
        rows["best"] = f"{best['metric']} {number(best['value'])} at step {best['step']:,}"
    if result.weights:
        rows["tested with" if result.updates else "weights"] = result.weights
    rows["directory"] = str(result.directory)
    if result.status == "interrupted":
        command = f"python -m framework.run {shlex.quote(f'resume={result.directory}')}"
        stored = RunDir(result.directory).config.exists()
        rows["continue"] = command if stored else "call run() again, with this directory"
    return f"{title}\n{aligned(rows)}"
