"""Child processes, for ranks and for a sweep's jobs.

A child that is forked from a parent that has imported torch starts in a tenth of the time that Python takes. Where
forking is unsafe, the child is spawned. Importing this module does not load torch.
"""

import gc
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.context import ForkProcess
from typing import Any, NoReturn

from framework.compat.processes import forget_exit_handlers, run_exit_handlers
from framework.distributed.memory import freeze_for_good
from framework.distributed.signals import end_with, held_back, interruption
from framework.launch import frozen_code

# The other optimizers import torch's compiler when they are made or first step.
_NEED_NO_COMPILER = {"torch.optim.AdamW", "torch.optim.Adam", "torch.optim.SGD", "framework.optim.Muon"}
_kept_to_one_thread = False


@contextmanager
def without_collection() -> Iterator[None]:
    """Import without garbage collection. Searching torch's million lasting objects takes a fifth of its import."""
    gc.disable()
    try:
        yield
    finally:
        freeze_for_good()
        gc.enable()


def stay_forkable() -> None:
    """Keep torch to one thread, because the child of a process that has used OpenMP would hang.

    Call this before any of the user's code is imported. Without it, children are spawned.
    """
    import torch

    global _kept_to_one_thread
    torch.set_num_threads(1)
    _kept_to_one_thread = True


def preload(settings: Mapping[str, Any]) -> None:
    """Load once, in the parent, what each forked rank or job with these settings would load for itself."""
    import torch

    from framework.rundir.environment import installation

    installation()
    divides_model = settings["ranks"] != 1 and not str(settings.get("parallel._target_")).endswith(".DDP")
    if divides_model:
        import_module("framework.parallel.pipeline")
    if divides_model or settings["compile"] or settings["optimizer._target_"] not in _NEED_NO_COMPILER:
        torch.compiler.disable()  # This only makes a decorator, but it imports the compiler to do so.
    if "tracker.tensorboard._target_" in settings:
        import_module("tensorboard.summary.writer.record_writer")
        import_module("tensorboard.plugins.hparams.plugin_data_pb2")
    if "tracker.wandb._target_" in settings:
        import_module("wandb")


def _can_fork() -> bool:
    import torch

    single_threaded = _kept_to_one_thread and torch.get_num_threads() == 1 and threading.active_count() == 1
    return sys.platform == "linux" and single_threaded and not torch.cuda.is_initialized()


class Child:
    """A process that runs `work(pipe)` and exits with the status that it returns.

    The child imports the same frozen code as its parent, and is killed if its parent dies. It takes SIGTERM, SIGINT,
    SIGUSR1 and SIGUSR2 as requests to save. `work` must be picklable, and may send one message down the pipe to the
    parent.
    """

    def __init__(self, work: Callable[[Connection], int]):
        self.message: Any = None  # what the child has sent, as of the last `poll`
        self.exit_code: int | None = None  # set by `poll` once the child has ended; negative if a signal killed it
        self._pipe, childs_end = Pipe(duplex=False)
        if _can_fork():
            context: Any = multiprocessing.get_context("fork")
        else:
            context = multiprocessing.get_context("spawn")
            multiprocessing.resource_tracker.ensure_running()  # Its start unblocks the signals held back below.
        self._process = context.Process(target=_run_child, args=(work, childs_end, os.getpid(), frozen_code.in_use()))
        sys.stdout.flush()
        with childs_end, held_back():  # A signal must wait until the child has its handlers.
            self._process.start()
        self._pid = self._process.pid

    def fileno(self) -> int:
        """A descriptor that becomes readable when the child sends its message or ends."""
        return self._process.sentinel if self._pipe.closed else self._pipe.fileno()

    def poll(self) -> None:
        """Bring `message` and `exit_code` up to date, for a child that was running."""
        self.exit_code = self._process.exitcode
        if not self._pipe.closed and self._pipe.poll():
            with self._pipe, suppress(EOFError, OSError):  # The child may have ended without a message.
                self.message = self._pipe.recv()
        if self.exit_code is not None:
            self._pipe.close()
            self._process.close()

    def send_signal(self, number: signal.Signals) -> None:
        """Signal the child, unless it has ended."""
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


def wait_for_any(children: Iterable[Child], timeout: float) -> None:
    """Wait until a child sends its message or ends, or for `timeout` seconds, and then poll them all.

    A child's own children keep its descriptors open, so some endings are noticed only after the timeout.
    """
    running = [child for child in children if child.exit_code is None]
    if running:
        wait([child.fileno() for child in running], timeout)
    for child in running:
        child.poll()


def _run_child(
    work: Callable[[Connection], int], pipe: Connection, parent: int, code: frozen_code.FrozenCode | None
) -> None:
    end_with(parent)
    interruption.listen_until_exit()
    frozen_code.use(code)
    if isinstance(multiprocessing.current_process(), ForkProcess):
        forget_exit_handlers()  # They are the parent's.
    try:
        status = work(pipe)
    finally:
        gc.collect()  # This closes the files that the user's code left open.
        run_exit_handlers()
    exit_at_once(status)


def exit_at_once(status: int) -> NoReturn:
    """End this process without waiting for its threads, which after a failure may wait for other ranks forever."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
