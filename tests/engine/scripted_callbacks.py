"""Callbacks that play a fixed part."""

import os
import signal

from tests.processes import FORK


def at(handler, answers, rank=None):
    """A callback whose `handler` returns `answers[step]`, on one rank or on all."""

    def answer(self, event):
        return answers.get(event.step) if rank in (None, event.rank) else None

    return type("At", (), {handler: answer})()


def calling(handler, function):
    return type("Calling", (), {handler: lambda self, event: function(event)})()


def interrupt_at(*steps):
    """As a scheduler's TERM would."""
    return calling("on_step_done", lambda event: os.kill(os.getpid(), signal.SIGTERM) if event.step in steps else None)


def killed_at(step, make):
    """Run `make(killer)` in a process that dies in `step`, once all earlier saves are on the disk."""

    class Killer:
        def on_checkpoint_saved(self, event):
            """Listening makes each save finish before the next step."""

        def on_update_starting(self, event):
            if event.step == step:
                os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=lambda: make(Killer()).run())
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
