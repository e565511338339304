"""Sending events to a run's callbacks, and passing on the directives that they return."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from framework.core.directives import Directive
from framework.core.errors import ConfigError, RunError, require, require_count, suggest
from framework.engine.counters import Counters
from framework.engine.directives import Asked, Directives, UpdateDirectives
from framework.engine.events import (
    BEFORE_CLIPPING,
    BEFORE_UPDATE,
    HANDLERS,
    IN_A_STEP,
    Answer,
    Callback,
    Event,
    GradientsUnscaled,
    RunEnd,
    StepDone,
)
from framework.engine.metric_logger import MetricLogger
from framework.engine.view import RunView
from framework.optim.gradients import Gradients


def check_callback(name: str, callback: object) -> list[str]:
    """Refuse a callback, or its class, that has a misspelt handler or none. Returns the names of its handlers."""
    handlers = []
    for method in dir(callback):
        if not method.startswith("on_") or not callable(handler := getattr(callback, method)):
            continue
        if method not in HANDLERS:
            raise ConfigError(
                f"The callback {name} has a method {method}, but there is no such event. {suggest(method, HANDLERS)}"
            )
        if getattr(handler, "__func__", handler) is not getattr(Callback, method):
            handlers.append(method)
    require(handlers, f"The callback {name} handles no event. {suggest('', HANDLERS)}")
    return handlers


@dataclass(frozen=True)
class _Handler:
    callback_name: str
    method: Callable[[Any], Answer]
    every: int  # It is called only at steps that are a multiple of this.


@dataclass
class CallbackList:
    """A run's callbacks. Events that none of them handles are never made.

    A directive from any one rank must act on all, so the methods that pass directives on are collective.
    """

    by_name: Mapping[str, Any]
    run: RunView
    counters: Counters
    directives: Directives
    logger: MetricLogger

    def __post_init__(self) -> None:
        self.listening: Collection[type[Event]] = ()  # the events of the current step that some callback handles
        self._asked: list[Asked] = []  # on this rank, and not yet passed on
        self._step = 0
        self._epoch = 0
        self._microbatches = 0
        self._handlers: dict[type[Event], list[_Handler]] = {}
        for name, callback in self.by_name.items():
            every = getattr(callback, "listen_every", 1)
            require_count(f"The interval of the callback {name}", every)
            for method in check_callback(name, callback):
                kind = HANDLERS[method]
                handler = _Handler(name, getattr(callback, method), every if kind in IN_A_STEP else 1)
                self._handlers.setdefault(kind, []).append(handler)
        self._intervals = {(kind, each.every) for kind in IN_A_STEP for each in self._handlers.get(kind, ())}

    def handles(self, kind: type[Event]) -> bool:
        """Whether any callback has a handler for this kind of event."""
        return kind in self._handlers

    def emit(self, kind: type[Event], **fields: Any) -> None:
        """Send an event between steps, and pass on the directives. This is collective."""
        if self.handles(kind):
            self._send(kind, fields)
            self.logger.write_notes()
            if kind is not RunEnd:
                self.directives.submit(self._gather())

    def begin_step(self, microbatches: int) -> None:
        """Work out `listening` for the step that begins."""
        self._step = self.counters.step + 1
        self._epoch = self.run.progress.epoch
        self._microbatches = microbatches
        self.listening = {kind for kind, every in self._intervals if self._step % every == 0}
        if self.listening:
            # An event reads the counts, which can fail the run. That must happen also on ranks with no examples.
            self.counters.sync()

    def emit_on_this_rank(self, kind: type[Event], **fields: Any) -> None:
        """Send an event of the current step, if a callback listens. Its directives wait for the gradients."""
        if kind in self.listening:
            self._send(kind, fields)

    def abandon_step(self) -> None:
        """Forget what callbacks have asked for and logged in a step that does not count."""
        self._asked = []
        self.logger.discard_notes()

    def before_clipping(self, gradients: Gradients) -> UpdateDirectives:
        """Send `GradientsUnscaled`, and say what has been asked of this update so far. This is collective."""
        if not any(kind in self.listening for kind in BEFORE_CLIPPING):
            return UpdateDirectives()
        self.emit_on_this_rank(GradientsUnscaled, _gradients=gradients)
        return self.directives.submit_in_update(self._gather(), clipped=False)

    def before_update(self, gradients: Gradients) -> UpdateDirectives:
        """Send the events that follow clipping, and say what they ask of this update. This is collective."""
        if not any(kind in self.listening for kind in BEFORE_UPDATE):
            return UpdateDirectives()
        for kind in BEFORE_UPDATE:
            self.emit_on_this_rank(kind, _gradients=gradients)
        return self.directives.submit_in_update(self._gather(), clipped=True)

    def end_step(self) -> None:
        """Send `StepDone` for the step that has just been counted, and pass on the directives. This is collective."""
        asked = []
        if StepDone in self.listening:
            self._send(StepDone, self._describe_step())
            asked = self._gather()
        self.logger.write_notes()
        self.directives.apply_deferred()
        self.directives.submit(asked)

    def _describe_step(self) -> dict[str, Any]:
        summary = self.counters.last_step
        loss = math.nan
        if summary.weight:
            loss = sum(self.run.world.all_gather_object(summary.total)) / summary.weight
        return {
            "applied": summary.reason is None,
            "reason": summary.reason,
            "loss": loss,
            "weight": summary.weight,
            "grad_norm": summary.grad_norm,
            "lr": next(iter(self.run.learning_rates.values())),
        }

    def _send(self, kind: type[Event], fields: Mapping[str, Any]) -> None:
        in_a_step = kind in IN_A_STEP
        event = kind(
            run=self.run,
            epoch=self._epoch if in_a_step else self.run.progress.epoch,
            step=self._step if in_a_step else self.counters.step,
            updates=self.counters.updates,
            microbatches=self._microbatches,
            rank=self.run.world.rank,
            world_size=self.run.world.size,
            _log=self.logger.note,
            **fields,
        )
        for handler in self._handlers[kind]:
            if event.step % handler.every or (answer := handler.method(event)) is None:
                continue
            name = handler.callback_name
            for directive in answer if isinstance(answer, list | tuple) else [answer]:
                if not isinstance(directive, Directive):
                    raise RunError(f"The callback {name} returned {directive!r}, which is not a directive.")
                self._asked.append(Asked(name, directive))

    def _gather(self) -> list[Asked]:
        """The directives of all ranks. One that several ranks returned comes once."""
        mine, self._asked = self._asked, []
        agreed: list[Asked] = []
        for theirs in self.run.world.all_gather_object(mine):
            agreed += [asked for asked in theirs if asked not in agreed]
        return agreed

    def close(self) -> None:
        """Let callbacks undo what they did to the process or the model, however the run ends."""
        with ExitStack() as stack:
            for callback in self.by_name.values():
                if hasattr(callback, "close"):
                    stack.callback(callback.close)

    def state_dict(self) -> dict[str, Any]:
        stateful = {name: each for name, each in self.by_name.items() if hasattr(each, "state_dict")}
        return {"per_rank": {name: callback.state_dict() for name, callback in stateful.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own_state in state["per_rank"].items():
            if name in self.by_name:
                self.by_name[name].load_state_dict(own_state)
