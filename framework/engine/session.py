"""One start of a run: its process group, its locked directory, and an honest record of how it ended."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import torch

from framework.core.errors import ConfigError, RunError, describe_error
from framework.core.files import write_text
from framework.core.secrets import scrub
from framework.core.seeds import deterministic_kernels, preserved_random_state
from framework.distributed.signals import interruption
from framework.distributed.world import World, joined
from framework.engine.counters import Counters
from framework.engine.evaluator import Evaluator
from framework.engine.metric_logger import MetricLogger
from framework.engine.settings import Invocation, Settings
from framework.rundir.directory import RunDir, create_new
from framework.rundir.environment import recorded_threads, write_environment
from framework.rundir.result import Result
from framework.terminal.console import FILE_ONLY, logging_to, summary
from framework.trackers import Tracking

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ResultSources:
    counters: Counters
    logger: MetricLogger
    evaluator: Evaluator


class Session:
    """Writes the files that say what was run and how it ended. Until `begin`, the directory is only read.

    Attributes:
        began: The `time.monotonic()` at which this start began.
    """

    def __init__(self, world: World, run_dir: RunDir, invocation: Invocation, began: float):
        self.world = world
        self.run_dir = run_dir
        self.began = began
        self._invocation = invocation
        self._sources: _ResultSources | None = None

    @property
    def has_begun(self) -> bool:
        """Whether the directory has been written to."""
        return self._sources is not None

    def begin(self, counters: Counters, logger: MetricLogger, evaluator: Evaluator) -> None:
        """Start writing, now that everything has been checked. The result will be read from these three parts."""
        self._sources = _ResultSources(counters, logger, evaluator)
        self.world.broadcast_from_rank0(lambda: self._record_start(counters.step, logger))
        for difference in self._invocation.differences:
            log.info("%s", difference, extra=FILE_ONLY)

    def _record_start(self, step: int, logger: MetricLogger) -> None:
        invocation = self._invocation
        self.run_dir.result.unlink(missing_ok=True)
        write_environment(self.run_dir.path, step, self.world.size, self.world.device)
        if invocation.config:
            write_text(self.run_dir.config, invocation.config)
        logger.open(Tracking(self.run_dir.path, step, invocation.hyperparameters, invocation.group))

    def end(self, status: str, reason: str | None = None, weights: str | None = None) -> Result:
        """Close the trackers, write the result and show it. This is collective."""

        def record() -> Result:
            assert self._sources is not None
            self._sources.logger.close(status)
            result = self._result(status, reason, weights)
            self.run_dir.write_result(result)
            return result

        result = self.world.broadcast_from_rank0(record)
        log.info("%s", summary(result))
        return result

    def record_failure(self, error: BaseException) -> None:
        """Write the result of a start that raised. This runs no collective, because the other ranks may be gone."""
        if not self.world.is_rank0:
            return
        if not self.has_begun and (isinstance(error, ConfigError) or self.run_dir.result.exists()):
            return  # The directory is as the last start left it.
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        if self._sources:
            self._sources.counters.give_up_waiting()
        with suppress(Exception):  # A full disk must not hide the error that it caused.
            log.error("%s", error, exc_info=None if isinstance(error, RunError) else error, extra=FILE_ONLY)
            self.run_dir.write_result(self._result(status, describe_error(error)))
        with suppress(Exception):
            if self._sources:
                self._sources.logger.close(status)

    def _result(self, status: str, reason: str | None, weights: str | None = None) -> Result:
        seconds = round(time.monotonic() - self.began, 3)
        result = Result(self.run_dir.path, status, reason=reason and scrub(reason), weights=weights, seconds=seconds)
        if sources := self._sources:
            result.step = sources.counters.step
            result.updates = sources.counters.updates
            result.skipped = sources.counters.skipped
            result.metrics = sources.logger.latest
            result.best = sources.evaluator.best
        return result


@contextmanager
def open_session(settings: Settings) -> Iterator[Session]:
    """Join the other ranks, lock the directory and set the process up. All of that is undone at the end."""
    began = time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(interruption.listening())
        world = stack.enter_context(joined(str(settings.device), settings.parallel.seconds))
        stack.enter_context(deterministic_kernels(world.device))
        stack.enter_context(preserved_random_state(world.device))
        run_dir = RunDir(world.broadcast_from_rank0(lambda: _claim_directory(settings, stack)))
        stack.enter_context(logging_to(run_dir.log if world.is_rank0 else None))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        threads = settings.threads or world.broadcast_from_rank0(lambda: recorded_threads(run_dir.path, world.size))
        torch.set_num_threads(threads or torch.get_num_threads())

        session = Session(world, run_dir, settings.invocation, began)
        try:
            yield session
        except BaseException as error:
            session.record_failure(error)
            if session.has_begun and isinstance(error, ConfigError):  # That kind promises that nothing was trained.
                raise RunError(str(error)) from error
            raise


def _claim_directory(settings: Settings, stack: ExitStack) -> Path:
    """Choose the directory, and lock it until the stack is closed."""
    if settings.directory is None:
        path = create_new(Path("outputs", settings.invocation.name, f"{datetime.now():%Y-%m-%d_%H-%M-%S}"))
    else:
        path = Path(settings.directory)
        RunDir(path).require_usable()
    stack.enter_context(RunDir(path).locked())
    return path
