"""One start of a run: its process group, its locked directory, and an honest record of how it ended."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import torch

from framework.core.errors import ConfigError, RunError, describe
from framework.core.files import write_text
from framework.core.secrets import scrub
from framework.core.seeds import deterministic_kernels
from framework.distributed.signals import interruption
from framework.distributed.world import World, joined
from framework.engine.run import Run
from framework.engine.settings import Settings
from framework.rundir.directory import RunDir, create_new
from framework.rundir.environment import recorded_threads, write_environment
from framework.rundir.result import Result
from framework.terminal.console import FILE_ONLY, logging_to, summary

log = logging.getLogger(__name__)


class Session:
    def __init__(self, settings: Settings, world: World, directory: Path, began: float):
        self.settings, self.world, self.directory, self.began = settings, world, directory, began
        self.run: Run | None = None  # set once the directory is being written to

    def begin(self, run: Run) -> None:
        """Everything has been checked. Until now, the directory was only read."""

        def record() -> None:
            (self.directory / "result.json").unlink(missing_ok=True)
            write_environment(self.directory, run.progress.step, self.world.size, self.world.device)
            if self.settings.invocation.config:
                write_text(self.directory / "config.yaml", self.settings.invocation.config)
            run.logbook.open()

        self.run = run
        self.world.broadcast_from_rank0(record)
        for difference in self.settings.invocation.differences:
            log.info("%s", difference, extra=FILE_ONLY)

    def result(self, status: str, reason: str | None = None, weights: str | None = None) -> Result:
        result = Result(self.directory, status, reason=reason and scrub(reason), weights=weights)
        result.seconds = round(time.monotonic() - self.began, 3)
        if run := self.run:
            result.step, result.updates, result.skipped = (
                run.progress.step,
                run.progress.updates,
                run.progress.skipped,
            )
            result.metrics, result.best = run.latest, run.best
        return result

    def end(self, status: str, reason: str | None = None, weights: str | None = None) -> Result:
        def record() -> Result:
            if self.run:
                self.run.logbook.close(status)
            result = self.result(status, reason, weights)
            RunDir(result.directory).write_result(result)
            return result

        result = self.world.broadcast_from_rank0(record)
        log.info("%s", summary(result))
        return result

    def failed(self, error: BaseException) -> None:
        """On the leader, without a collective: the other ranks may be gone."""
        untouched = self.run is None and (isinstance(error, ConfigError) or (self.directory / "result.json").exists())
        if untouched or not self.world.is_rank0:
            return
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with suppress(Exception):  # a full disk must not hide the error that it caused
            log.error("%s", error, exc_info=None if isinstance(error, RunError) else error, extra=FILE_ONLY)
            RunDir(self.directory).write_result(self.result(status, describe(error)))
        with suppress(Exception):
            if self.run:
                self.run.logbook.close(status)


def _claim(settings: Settings, stack: ExitStack) -> Path:
    if settings.directory is None:
        directory = create_new(Path("outputs", settings.invocation.name, f"{datetime.now():%Y-%m-%d_%H-%M-%S}"))
    else:
        directory = Path(settings.directory)
        RunDir(directory).require_usable()
    stack.enter_context(RunDir(directory).locked())
    return directory


@contextmanager
def session(settings: Settings) -> Iterator[Session]:
    began = time.monotonic()
    with (
        interruption.listening(),
        joined(str(settings.device), settings.parallel.seconds) as world,
        deterministic_kernels(world.device),
        ExitStack() as stack,
    ):
        directory = world.broadcast_from_rank0(lambda: _claim(settings, stack))
        stack.enter_context(logging_to(directory if world.is_rank0 else None))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(
            settings.threads
            or world.broadcast_from_rank0(lambda: recorded_threads(directory, world.size))
            or torch.get_num_threads()
        )
        current = Session(settings, world, directory, began)
        try:
            yield current
        except BaseException as error:
            current.failed(error)
            if current.run and isinstance(error, ConfigError):  # that kind promises that nothing was trained
                raise RunError(str(error)) from error
            raise
