"""Telling the user why a run did not finish."""

import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from framework.core.errors import EXIT_STATUS, ConfigError, PeerError, RunError, describe
from framework.core.paths import PACKAGE
from framework.core.secrets import scrub
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import errors


@dataclass
class Failure:
    status: str  # failed, refused or interrupted
    reason: str
    trace: str = ""
    secondary: bool = False  # caused by another rank's failure
    moment: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupted", str(error) or "SIGINT")
        status = "refused" if isinstance(error, ConfigError) else "failed"
        trace = "" if isinstance(error, RunError) else _trace(error)
        return cls(status, scrub(describe(error)), scrub(trace), isinstance(error, PeerError))

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.status]

    def show(self) -> None:
        if self.trace:
            errors.print(self.trace, end="")
        errors.print(f"{'Interrupted' if self.status == 'interrupted' else 'Error'}: {self.reason}", style="red")

    def record(self, directory: Path) -> None:
        """For a run whose own processes are gone. A directory that someone else holds, or that is done, is left."""
        with suppress(RunError, OSError), RunDir(directory).locked():
            result = RunDir(directory).read_result()
            if result and result.finished:
                return
            steps = (row["step"] for row in RunDir(directory).metrics.rows())
            result = result or Result(directory, "failed", max(steps, default=0))
            with (directory / "run.log").open("a", encoding="utf-8") as log:
                log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} ERROR {self.reason}\n{self.trace}")
            result.status, result.reason = "interrupted" if self.status == "interrupted" else "failed", self.reason
            RunDir(result.directory).write_result(result)


def _trace(error: BaseException) -> str:
    """The traceback, from where it enters the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    ours = frames is None or _is_ours(frames.tb_frame.f_code.co_filename)
    return "".join(traceback.format_exception(type(error), error, error.__traceback__ if ours else frames))


def _is_ours(file: str) -> bool:
    return Path(file).is_relative_to(PACKAGE) and not Path(file).is_relative_to(PACKAGE / "experiments")
