"""Running a sweep's jobs side by side, each in a fresh process."""

import os
import signal
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from typing import Any

from omegaconf import DictConfig

from framework.config.job import Job
from framework.core.errors import EXIT_STATUS
from framework.distributed.signals import ending, held_back, interruption
from framework.launch import forking, hydra_job, snapshot
from framework.launch.board import Board
from framework.launch.execute import execute
from framework.launch.failures import Failure
from framework.launch.slots import Slots
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import console, errors

_REFRESH = 0.25  # seconds
_REASON = 1000  # characters, which a pipe holds without a reader


def carry_out(master: DictConfig, job: Job, number: int, parent: Any = None) -> int:
    """A sweep's job, in its own process. However it ends, its directory says so.

    A full disk takes no such record, so the reason also goes down the pipe to the `parent`.
    """
    outcome = hydra_job.around(master, job, number, execute)
    if isinstance(outcome, int):
        return outcome
    if parent:
        parent.send(outcome.reason[:_REASON])
    outcome.show()
    recorded = RunDir(job.directory).result_of_job()
    if recorded is None or recorded.reason != outcome.reason:
        outcome.record(job.directory)
    return outcome.exit_status


def _child(master: DictConfig, job: Job, number: int, gpus: list[str], parent: int, code: Any, pipe: Any) -> None:
    with forking.as_child(parent):
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        with suppress(OSError):  # the run cannot write there either, and says so
            job.directory.mkdir(exist_ok=True)
            with (job.directory / "output.log").open("ab") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
        console.no_color = errors.no_color = True
        snapshot.use(code)
        status = carry_out(master, job, number, pipe)
    os._exit(status)


@dataclass
class _Running:
    number: int
    job: Job
    retries: int
    gpus: list[str]
    process: Any
    pipe: Any


def run_jobs(
    master: DictConfig, jobs: Sequence[tuple[int, Job]], slots: Slots, options: Mapping[str, Any]
) -> list[Result]:
    """Gives the last result of each job that ran."""
    results: dict[int, Result] = {}
    waiting = deque((number, job, options["retries"]) for number, job in jobs)
    running: dict[int, _Running] = {}
    halted = asked = False
    with closing(Board(len(jobs))) as board:
        while running or (waiting and not halted):
            halted = halted or bool(interruption.reason)
            if halted and not asked:
                asked = True
                for each in running.values():
                    with suppress(ProcessLookupError):
                        os.kill(each.process.pid, signal.SIGUSR1)
                board.console.print(f"Stopping: no more jobs start, and the {len(running)} running will save.")
            while waiting and len(running) < slots.at_once and not (halted or interruption.reason):
                number, job, retries = waiting.popleft()
                gpus = slots.take(job)
                pipe, far_end = Pipe(duplex=False)
                arguments = (master, job, number, gpus, os.getpid(), snapshot.in_use(), far_end)
                process = forking.context().Process(target=_child, args=arguments)
                sys.stdout.flush()
                with far_end, held_back():  # until the child can handle the signals
                    process.start()
                running[process.sentinel] = _Running(number, job, retries, gpus, process, pipe)
                board.started(job.directory)
            wait(list(running), _REFRESH if running else 0)
            # Asked directly, because a job's own children keep its sentinel open.
            for sentinel in [sentinel for sentinel, each in running.items() if not each.process.is_alive()]:
                ended = running.pop(sentinel)
                slots.release(ended.gpus)
                result = results[ended.number] = _result(ended)
                again = result.status == "failed" and ended.retries > 0 and not halted
                board.ended(result, ended.job.settings, again)
                if again:
                    waiting.appendleft((ended.number, ended.job, ended.retries - 1))
                halted = halted or (result.status == "failed" and not again and options["fail_fast"])
            board.refresh()
    return list(results.values())


def _result(ended: _Running) -> Result:
    code, directory = ended.process.exitcode, ended.job.directory
    ended.process.close()
    said = None
    with ended.pipe, suppress(EOFError):
        said = ended.pipe.recv() if ended.pipe.poll() else None
    result = RunDir(directory).result_of_job()
    if result and (result.finished or (said is None and code == result.exit_status)):
        return result
    failure = Failure(
        "interrupted" if code == EXIT_STATUS["interrupted"] else "failed", said or f"The job {ending(code)}."
    )
    if result and result.status == failure.status and (result.reason or "")[:_REASON] == failure.reason:
        return result
    failure.record(directory)
    return Result(directory, failure.status, reason=failure.reason)
