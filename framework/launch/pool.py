"""Running a sweep's jobs side by side, each in a fresh process."""

import os
import signal
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from omegaconf import DictConfig

from framework.config.job import Job
from framework.core.errors import EXIT_STATUS
from framework.distributed.signals import held_back, interruption
from framework.launch import forking, hydra_job, snapshot
from framework.launch.board import Board
from framework.launch.execute import execute
from framework.launch.failures import Failure, ending
from framework.launch.slots import Slots
from framework.records.result import Result
from framework.records.terminal import console, errors

_REFRESH = 0.25  # seconds


def carry_out(master: DictConfig, job: Job, number: int) -> int:
    """A sweep's job, in its own process. However it ends, its directory says so."""
    outcome = hydra_job.around(master, job, number, execute)
    if isinstance(outcome, int):
        return outcome
    outcome.show()
    recorded = Result.read(job.directory)
    if recorded is None or recorded.reason != outcome.reason:
        outcome.record(job.directory)
    return outcome.exit_status


def _child(master: DictConfig, job: Job, number: int, gpus: list[str], parent: int, code: Any) -> None:
    with forking.as_child(parent):
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        job.directory.mkdir(exist_ok=True)
        with (job.directory / "output.log").open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        console.no_color = errors.no_color = True
        snapshot.use(code)
        status = carry_out(master, job, number)
    os._exit(status)


@dataclass
class _Running:
    number: int
    job: Job
    retries: int
    gpus: list[str]
    process: Any


def run_jobs(master: DictConfig, jobs: Sequence[tuple[int, Job]], slots: Slots, options: Mapping[str, Any]) -> None:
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
                arguments = (master, job, number, gpus, os.getpid(), snapshot.in_use())
                process = forking.context().Process(target=_child, args=arguments)
                sys.stdout.flush()
                with held_back():  # until the child can handle them
                    process.start()
                running[process.sentinel] = _Running(number, job, retries, gpus, process)
                board.started(job.directory)
            wait(list(running), _REFRESH if running else 0)
            # Asked directly, because a job's own children keep its sentinel open.
            for sentinel in [sentinel for sentinel, each in running.items() if not each.process.is_alive()]:
                ended = running.pop(sentinel)
                slots.release(ended.gpus)
                result = _result(ended)
                again = result.status == "failed" and ended.retries > 0 and not halted
                board.ended(result, ended.job.settings, again)
                if again:
                    waiting.appendleft((ended.number, ended.job, ended.retries - 1))
                halted = halted or (result.status == "failed" and not again and options["fail_fast"])
            board.refresh()


def _result(ended: _Running) -> Result:
    code, directory = ended.process.exitcode, ended.job.directory
    ended.process.close()
    result = Result.read(directory)
    if result is None or code not in (result.exit_status, EXIT_STATUS["refused"]):
        failure = Failure("failed", f"The job {ending(code)}.")
        failure.record(directory)
        result = Result.read(directory) or Result(directory, "failed", reason=failure.reason)
    return result
