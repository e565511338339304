"""Why a run did not finish, in a form that can be shown, stored, and sent to another process."""

import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from framework.config import PACKAGE
from framework.core.errors import EXIT_STATUS, ConfigError, PeerError, RunError, describe_error
from framework.core.secrets import scrub
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import errors


@dataclass
class Failure:
    """An exception as plain data, or the death of a process."""

    status: str  # failed, refused or interrupted
    reason: str
    trace: str = ""
    secondary: bool = False  # whether another rank's failure caused it
    happened_at: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an exception, without any secret that its text may hold."""
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupted", str(error) or "SIGINT")
        status = "refused" if isinstance(error, ConfigError) else "failed"
        trace = "" if isinstance(error, RunError) else _traceback_from_user_code(error)
        return cls(status, scrub(describe_error(error)), scrub(trace), isinstance(error, PeerError))

    @property
    def exit_status(self) -> int:
        """The status with which the command line exits."""
        return EXIT_STATUS[self.status]

    def show(self) -> None:
        """Print the traceback and the reason."""
        if self.trace:
            errors.print(self.trace, end="")
        errors.print(f"{'Interrupted' if self.status == 'interrupted' else 'Error'}: {self.reason}", style="red")

    def record(self, directory: Path) -> Result:
        """Store this as the way in which the run in `directory` ended. A refusal is stored as `failed`."""
        status = "interrupted" if self.status == "interrupted" else "failed"
        return RunDir(directory).record_ending(status, self.reason, self.trace)


def _traceback_from_user_code(error: BaseException) -> str:
    """Format the traceback from where it enters the user's code, or all of it if it never does."""
    entry = error.__traceback__
    while entry and _is_in_framework(Path(entry.tb_frame.f_code.co_filename)):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry or error.__traceback__))


def _is_in_framework(file: Path) -> bool:
    return file.is_relative_to(PACKAGE) and not file.is_relative_to(PACKAGE / "experiments")
