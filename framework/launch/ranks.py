"""Running a job on several ranks of this machine, and naming the cause when one of them fails.

The ranks get the environment variables that torchrun would give them. torchrun's own launcher is not used, because it
takes every signal as an order to end the ranks, and ends them with SIGTERM, which here is a request to save.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
from torch.distributed import TCPStore

from framework.config.job import Job
from framework.distributed.signals import describe_exit, held_back, interruption
from framework.launch.failure import Failure
from framework.launch.processes import Child, exit_at_once, wait_for_any
from framework.rundir.environment import usable_cores

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # how long rank 0 has to close its logs after another rank has failed


def run_on_ranks(work: Callable[[Job], int | Failure], job: Job, count: int) -> int | Failure:
    """Call `work(job)` on `count` new ranks. Return their exit status, or the failure that came first.

    A signal to this process is passed on to the ranks. When one rank fails, the others are killed.
    """
    threads = job.threads or int(os.environ.get("OMP_NUM_THREADS") or max(1, usable_cores() // count))
    ranks: list[Child] = []
    # Binding first leaves no moment in which another process could take the port. The store's thread starts only
    # after the ranks, so that they are not forked from a process with threads.
    with socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN) as listener:
        port = listener.getsockname()[1]
        try:
            for rank in range(count):
                ranks.append(Child(partial(_run_rank, work, job, _environment(rank, count, port), threads)))
            store = TCPStore(_HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
            failure = _watch(ranks)
            del store  # It had to serve until the ranks ended.
        finally:
            interruption.forward = None
            _kill(ranks)
    if failure is None:
        return max(rank.message for rank in ranks)
    if failure.status != "refused":
        failure.record(job.directory)
    return failure


def _environment(rank: int, count: int, port: int) -> dict[str, str]:
    variables = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # Rank 0 joins the parent's store, and does not serve its own.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if sys.platform == "linux":  # Nothing outside this machine needs to reach the ranks.
        variables["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    return variables


def _run_rank(
    work: Callable[[Job], int | Failure], job: Job, environment: dict[str, str], threads: int, parent: Connection
) -> NoReturn:
    os.environ.update(environment)
    torch.set_num_threads(threads)
    outcome = work(job)
    parent.send(outcome)
    if isinstance(outcome, Failure):
        exit_at_once(1)
    sys.exit(outcome)  # Unlike a return to `Child`, this waits for the threads that the user's code has started.


def _watch(ranks: list[Child]) -> Failure | None:
    """Wait until all ranks have ended well, or one has not."""
    with held_back():
        interruption.forward = partial(_forward_signal, ranks)
        if interruption.reason:
            _forward_signal(ranks)
    while not (failed := [rank for rank in ranks if _has_failed(rank)]):
        if all(rank.exit_code is not None for rank in ranks):
            return None
        wait_for_any(ranks, _POLL_SECONDS)
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline and any(rank.exit_code is None for rank in ranks):
        wait_for_any(ranks, _POLL_SECONDS)
    return _first_failure(ranks, failed)


def _has_failed(rank: Child) -> bool:
    """Whether the rank has ended in any other way than by exiting with the status that it has sent."""
    return rank.exit_code is not None and rank.exit_code != rank.message


def _forward_signal(ranks: list[Child]) -> None:
    # Ctrl-C reaches the ranks by itself, so they would count a forwarded SIGINT as the second.
    name = "SIGUSR1" if interruption.reason == "SIGINT" else str(interruption.reason)
    for rank in ranks:
        rank.send_signal(signal.Signals[name])


def _kill(ranks: list[Child]) -> None:
    for rank in ranks:
        rank.send_signal(signal.SIGKILL)
    while any(rank.exit_code is None for rank in ranks):
        wait_for_any(ranks, _POLL_SECONDS)


def _first_failure(ranks: list[Child], failed_first: list[Child]) -> Failure:
    """Pick out the cause. When one rank fails, the others fail too, for the connection that they have lost."""
    reports = {number: rank.message for number, rank in enumerate(ranks) if isinstance(rank.message, Failure)}
    silent = [number for number in range(len(ranks)) if number not in reports]  # They died, or they hang.
    for number in silent:
        rank = ranks[number]
        # SIGKILL comes from outside, so it is the cause even if another rank's end was noticed sooner.
        if rank.exit_code is not None and (rank in failed_first or rank.exit_code == -signal.SIGKILL):
            return Failure("failed", f"Rank {number} {describe_exit(rank.exit_code)}.")

    number = min(reports, key=lambda each: (reports[each].secondary, reports[each].happened_at))
    failure = reports[number]
    if "timed out" in failure.reason.lower() and silent:
        reason = f"Rank {', '.join(map(str, silent))} did not answer rank {number} within parallel.timeout."
        return Failure("failed", reason, failure.trace)
    if failure.status == "failed":
        failure.reason = f"On rank {number}: {failure.reason}"
    return failure
