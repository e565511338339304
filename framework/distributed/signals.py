"""Signals that ask a run to save and end, and children that end with their parent."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


class Interruption:
    """Remembers the first signal, so that the loop can act on it between steps."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.forward: Callable[[], None] | None = None  # how a parent passes the request on
        self._pressed = False

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._pressed:
                os._exit(128 + number)
            self._pressed = True
        self.reason = self.reason or signal.Signals(number).name
        if self.forward:
            self.forward()

    @contextmanager
    def listening(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGTERM) == self._handle:
            yield
            return
        self.reason, self._pressed = None, False
        before = {number: signal.signal(number, self._handle) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that has nothing to save: a signal raises KeyboardInterrupt."""

        def stop() -> None:
            raise KeyboardInterrupt(self.reason)

        self.forward = stop
        try:
            if self.reason:
                stop()
            yield
        finally:
            self.forward = None

    def listen_until_exit(self) -> None:
        self.forward = None
        for number in SIGNALS:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


interruption = Interruption()


@contextmanager
def held_back() -> Iterator[None]:
    """Delay the signals. A child started in here never sees them until it asks to."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    name = signal.Signals(-exit_code).name
    return f"was killed by {name}" + ", as happens when memory runs out" * (name == "SIGKILL")


def end_with(parent: int) -> None:
    """Have the kernel kill this process when its parent dies, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
