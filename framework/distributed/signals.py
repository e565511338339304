"""Signals that ask a run to save and end, and children that end with their parent. This module loads no torch."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1  # from prctl.h


class Interruption:
    """Remembers the first signal, so that the loop can act on it between steps. A second Ctrl-C ends the process."""

    def __init__(self) -> None:
        self.reason: str | None = None  # the name of the first signal
        self.forward: Callable[[], None] | None = None  # is called on each signal; a parent passes it on with this
        self._had_sigint = False

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._had_sigint:
                os._exit(128 + number)
            self._had_sigint = True
        self.reason = self.reason or signal.Signals(number).name
        if self.forward:
            self.forward()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals until exit, unless that is already so. Python allows it only in the main thread."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGTERM) == self._handle:
            yield
            return
        self.reason = None
        self._had_sigint = False
        earlier_handlers = {number: signal.signal(number, self._handle) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)
            self.reason = None  # It would otherwise end the next run, if that is in another thread.

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Make a signal raise KeyboardInterrupt, also one that came earlier. This is for work with nothing to save."""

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
        """Handle the signals for the rest of this process, even if it was started with them `held_back`."""
        self.forward = None
        for number in SIGNALS:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


interruption = Interruption()  # There is one, because signal handlers belong to the process.


@contextmanager
def held_back() -> Iterator[None]:
    """Delay the signals until exit. A child that is started in here does not see them until it unblocks them."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def describe_exit(exit_code: int) -> str:
    """Describe how a process ended, such as "exited with status 1". A negative code is the signal that killed it."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    if exit_code == -signal.SIGKILL:
        return "was killed by SIGKILL, as happens when memory runs out"
    return f"was killed by {signal.Signals(-exit_code).name}"


def end_with(parent: int) -> None:
    """Have Linux kill this process when its parent, which has this pid, dies in any way."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before the request.
        os._exit(1)
