"""Running one job, in this process or on ranks that it starts, and naming the cause when a rank fails.

The ranks get the environment variables that torchrun would give them. torchrun's own launcher is not used, because it
takes every signal as an order to end the ranks, and ends them with SIGTERM, which here is a request to save.
"""

import math
import os
import signal
import socket
import sys
import time
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write
from torch.distributed import TCPStore

from framework.compat.hydra import HydraCallbacks
from framework.config.instantiate import instantiate
from framework.config.job import Job
from framework.core.errors import ConfigError
from framework.distributed.signals import describe_exit, held_back, interruption
from framework.launch.failure import Failure
from framework.launch.processes import Child, exit_at_once, wait_for_any
from framework.rundir.environment import usable_cores

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # how long rank 0 has to close its logs after another rank has failed


def launched_ranks() -> int | None:
    """The number of ranks, if torchrun or a cluster has started this process as one of them."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def execute(job: Job, master: DictConfig) -> int | Failure:
    """Run a job with what Hydra offers around one: `HydraConfig`, its callbacks, `env_set` and `chdir`.

    Return the exit status, or what went wrong. `master` is changed, so a sweep must call this in the job's own process.
    """
    hydra = master.hydra
    in_sweep = job.number is not None
    with read_write(hydra):
        hydra.runtime.output_dir = str(job.directory.absolute())
        if in_sweep:
            hydra.job.num = job.number
            hydra.job.id = str(job.number)
    if not (hydra.callbacks or hydra.job.chdir or hydra.job.env_set or hydra.output_subdir):
        # Only HydraConfig is needed, and Hydra's `run_job` would copy the config five times to set it.
        HydraConfig.instance().cfg = master  # type: ignore[assignment]
        return _run(job)

    job.directory = job.directory.absolute()
    config: Any = OmegaConf.create({**job.config, "hydra": hydra})
    callbacks = HydraCallbacks(config)
    if not in_sweep:
        callbacks.on_run_start(config=config, config_name=hydra.job.config_name)
    context = HydraContext(config_loader=None, callbacks=callbacks)  # type: ignore[arg-type]
    returned = run_job(lambda _: _run(job), config, "hydra.runtime.output_dir", None, context, configure_logging=False)
    if not in_sweep:
        callbacks.on_run_end(config=config, config_name=hydra.job.config_name, job_return=returned)
    return returned.return_value


def _run(job: Job) -> int | Failure:
    ranks = job.values()["ranks"]
    if ranks == 1 or launched_ranks():
        return _run_here(job)
    return _run_on_ranks(job, ranks)


def _run_here(job: Job) -> int | Failure:
    try:
        runner = instantiate(job)
        mode = job.values()["mode"]
        if mode == "evaluate":
            return runner.evaluate().exit_status
        if mode == "predict":
            return runner.write_predictions().exit_status
        return runner.run(pause_at=job.pause_at).exit_status
    except BaseException as error:  # The user's code may call sys.exit(0), which is no success.
        return Failure.of(job.located(error) if isinstance(error, ConfigError) else error)


def _run_on_ranks(job: Job, count: int) -> int | Failure:
    """Run the job on `count` new ranks. Return their exit status, or the failure that came first.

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
                ranks.append(Child(partial(_run_rank, job, rank, count, port, threads)))
            store = TCPStore(_HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
            failure = _watch(ranks)
            del store  # It had to serve until the ranks ended.
        finally:
            interruption.forward = None
            for child in ranks:
                child.send_signal(signal.SIGKILL)
            _wait_for_all(ranks)
    if failure is None:
        return max(rank.message for rank in ranks)
    if failure.status != "refused":
        failure.record(job.directory)
    return failure


def _run_rank(job: Job, rank: int, count: int, port: int, threads: int, parent: Connection) -> NoReturn:
    env = os.environ
    env.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    env.update(GROUP_RANK="0", GROUP_WORLD_SIZE="1", MASTER_ADDR=_HOST, MASTER_PORT=str(port))
    env["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # Rank 0 joins the parent's store, and does not serve its own.
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if sys.platform == "linux":  # Nothing outside this machine needs to reach the ranks.
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads)
    outcome = _run_here(job)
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
    # A rank ends well by exiting with the status that it has sent.
    while not (failed := [rank for rank in ranks if rank.exit_code not in (None, rank.message)]):
        if all(rank.exit_code is not None for rank in ranks):
            return None
        wait_for_any(ranks, _POLL_SECONDS)
    _wait_for_all(ranks, _GRACE_SECONDS)
    return _first_failure(ranks, failed)


def _forward_signal(ranks: list[Child]) -> None:
    # Ctrl-C reaches the ranks by itself, so they would count a forwarded SIGINT as the second.
    name = "SIGUSR1" if interruption.reason == "SIGINT" else str(interruption.reason)
    for rank in ranks:
        rank.send_signal(signal.Signals[name])


def _wait_for_all(ranks: list[Child], timeout: float = math.inf) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and any(rank.exit_code is None for rank in ranks):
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
