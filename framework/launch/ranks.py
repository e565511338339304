"""Ranks on this machine, started by torch's elastic launcher."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from framework.config.job import Job
from framework.distributed.signals import ending, held_back, interruption
from framework.launch import forking, snapshot
from framework.launch.failures import Failure
from framework.rundir.environment import usable_cores

_LAST_WORDS = 0.5  # seconds for rank 0 to close its logs after another has failed


class _Watch:
    """The launcher would end the other ranks with SIGTERM, which they take as a request to save, and wait
    half a minute. It would treat a user's signal alike. So the parent handles both itself.
    """

    def __init__(self, context: Any, ranks: int, folder: Path):
        self.pids, self.asked = context.RawArray("i", ranks), context.RawValue("i", 0)
        self.folder, self.parent = folder, os.getpid()
        self.deaths: dict[int, int | None] = {}  # exit codes; None where the launcher collected it first

    def signal_all(self, number: int) -> None:
        for pid in filter(None, self.pids):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def forward(self) -> None:
        # A rank would count a forwarded SIGINT as the second Ctrl-C.
        self.asked.value = (
            signal.SIGUSR1 if interruption.reason == "SIGINT" else signal.Signals[str(interruption.reason)]
        )
        self.signal_all(self.asked.value)

    def child_ended(self, *_: Any) -> None:
        if self.deaths:
            return
        for rank, pid in enumerate(self.pids):
            try:
                ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) if pid else None
            except ChildProcessError:
                self.deaths[rank], self.pids[rank] = None, 0
                continue
            if ended and ended.si_status:
                self.deaths[rank] = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        if self.deaths:
            time.sleep(_LAST_WORDS)
            self.signal_all(signal.SIGKILL)

    def first_failure(self, collected: dict[int, int]) -> Failure:
        """`collected` has the exit codes that the launcher saw."""
        reports = {int(path.stem): pickle.loads(path.read_bytes()) for path in self.folder.glob("*.failure")}
        unwatched = [(rank, code) for rank, code in collected.items() if not self.pids[rank]]  # so not killed by us
        for rank, code in [*unwatched, *self.deaths.items(), *(() if self.deaths else collected.items())]:
            if code and rank not in reports:
                return Failure("failed", f"Rank {rank} {ending(code)}.")
        if not reports:
            return Failure("failed", "A rank ended without a word.")
        rank, failure = min(reports.items(), key=lambda item: (item[1].secondary, item[1].moment))
        silent = [str(each) for each in range(len(self.pids)) if each not in reports]
        if "timed out" in failure.reason.lower() and silent:
            return Failure(
                "failed", f"Rank {', '.join(silent)} did not answer rank {rank} within parallel.timeout.", failure.trace
            )
        if failure.status == "failed":
            failure.reason = f"On rank {rank}: {failure.reason}"
        return failure


def _rank(job: Job, work: Callable[[Job], int | Failure], watch: _Watch, threads: int, code: Any) -> int:
    rank = int(os.environ["LOCAL_RANK"])
    with forking.as_child(watch.parent):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        watch.pids[rank] = os.getpid()
        if watch.asked.value:
            signal.raise_signal(watch.asked.value)
        snapshot.use(code)
        torch.set_num_threads(threads)
        outcome = work(job)
        if isinstance(outcome, int):
            watch.pids[rank] = 0  # its end will be no death
            return outcome
        draft = watch.folder / f"{rank}.draft"
        draft.write_bytes(pickle.dumps(outcome))
        draft.rename(draft.with_suffix(".failure"))
        sys.stdout.flush()
        os._exit(1)  # a normal exit would wait for threads that are waiting for other ranks


def execute_on_ranks(job: Job, ranks: int, work: Callable[[Job], int | Failure]) -> int | Failure:
    context = forking.context()
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn", "torch.distributed.launcher"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
    if sys.platform == "linux":  # nothing outside this machine needs to reach the ranks
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    threads = job.threads or int(os.environ.get("OMP_NUM_THREADS") or max(1, usable_cores() // ranks))
    with tempfile.TemporaryDirectory() as folder:
        watch = _Watch(context, ranks, Path(folder))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=Path(folder).name,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            monitor_interval=0.02,
            start_method=context.get_start_method(),
            logs_specs=DefaultLogsSpecs(log_dir=folder),
            signals_to_handle="SIGQUIT",
        )
        before = signal.signal(signal.SIGCHLD, watch.child_ended)
        with held_back():
            interruption.forward = watch.forward
            if interruption.reason:
                watch.forward()
        try:
            return max(elastic_launch(config, _rank)(job, work, watch, threads, snapshot.in_use()).values())
        except ChildFailedError as error:
            failure = watch.first_failure({rank: each.exitcode for rank, each in error.failures.items()})
        finally:
            interruption.forward = None
            signal.signal(signal.SIGCHLD, before)
    if failure.status != "refused":
        failure.record(job.directory)
    return failure
