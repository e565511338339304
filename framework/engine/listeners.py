"""Sending events to callbacks, and keeping the directives that they answer with."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from framework.core.directives import Directive
from framework.core.errors import ConfigError, RunError, nearest, require, require_count
from framework.core.events import EVERY_STEP, HANDLERS, StepDone
from framework.engine.settings import by_name

if TYPE_CHECKING:
    from framework.engine.run import Run


def check_callback(name: str, callback: Any) -> None:
    """`callback` may also be its class."""
    handlers = [method for method in dir(callback) if method.startswith("on_") and callable(getattr(callback, method))]
    for method in handlers:
        if method not in HANDLERS:
            raise ConfigError(
                f"The callback {name} has a method {method}, but there is no such event. {nearest(method, HANDLERS)}"
            )
    require(handlers, f"The callback {name} handles no event. {nearest('', HANDLERS)}")


class Listeners:
    """A callback with `listen_every = n` gets the events inside a step only at every n-th step."""

    def __init__(self, run: Run):
        self.run = run
        self.callbacks: Mapping[str, Any] = by_name(run.settings.callbacks)
        self.answers: list[tuple[str, Directive]] = []
        self.heard = False  # whether an event has gone out, on any rank, since the answers were collected
        self.microbatches = 0
        self.now: Collection[type] = ()  # the events of this step that someone listens to
        self._handlers: dict[type, list[tuple[str, Any, int]]] = {}
        self._step = self._epoch = 0
        for name, callback in self.callbacks.items():
            check_callback(name, callback)
            every = getattr(callback, "listen_every", 1)
            require_count(f"The interval of the callback {name}", every)
            for method, kind in HANDLERS.items():
                if handler := getattr(callback, method, None):
                    self._handlers.setdefault(kind, []).append((name, handler, every if kind in EVERY_STEP else 1))
        self._periods = {(kind, every) for kind in EVERY_STEP for _, _, every in self._handlers.get(kind, ())}

    def wants(self, kind: type) -> bool:
        return kind in self._handlers

    def begin_step(self) -> Collection[type]:
        if self._periods:
            self._step, self._epoch = self.run.progress.step + 1, self.run.progress.epoch
            self.now = {kind for kind, every in self._periods if self._step % every == 0}
            if self.now:
                self.run.logbook.finish_row()
        return self.now

    def abandon_step(self) -> None:
        self.answers.clear()
        self.run.logbook.take_notes()

    def emit(self, kind: type, **fields: Any) -> None:
        if kind not in self._handlers:
            return
        run, inside = self.run, kind in EVERY_STEP
        step, epoch = (self._step, self._epoch) if inside else (run.progress.step, run.progress.epoch)
        identity = {"epoch": epoch, "step": step, "updates": run.progress.updates, "microbatches": self.microbatches}
        event = kind(run=run, rank=run.world.rank, world_size=run.world.size, **identity, **fields)
        for name, handler, every in self._handlers[kind]:
            if step % every == 0 and (answer := handler(event)) is not None:
                for directive in answer if isinstance(answer, list | tuple) else [answer]:
                    if not isinstance(directive, Directive):
                        raise RunError(f"The callback {name} returned {directive!r}, which is not a directive.")
                    self.answers.append((name, directive))
        if not inside or kind is StepDone:
            self.heard = True
            run.logbook.write_notes()

    def end_step(self) -> None:
        """Send StepDone. The step has been counted."""
        run = self.run
        if StepDone in self.now:
            run.ledger.settle()
            outcome = run.ledger.outcome
            loss = sum(run.world.all_gather_object(outcome.total)) / outcome.weight if outcome.weight else float("nan")
            facts = {"loss": loss, "weight": outcome.weight, "grad_norm": outcome.grad_norm, "lr": outcome.rates[0]}
            self.emit(StepDone, applied=outcome.reason is None, reason=outcome.reason, **facts)
        run.logbook.write_notes()

    def close(self) -> None:
        """Let callbacks undo what they did to the process or the model, however the run ends."""
        with ExitStack() as stack:
            for callback in self.callbacks.values():
                if hasattr(callback, "close"):
                    stack.callback(callback.close)

    def collect(self) -> list[tuple[str, Directive]]:
        """Every rank's answers, each once. All ranks must call this together."""
        mine, self.answers, self.heard = self.answers, [], False
        agreed: list[tuple[str, Directive]] = []
        for answers in self.run.world.all_gather_object(mine):
            agreed += [answer for answer in answers if answer not in agreed]
        return agreed
