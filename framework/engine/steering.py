"""Directives: checked together, then carried out all or none."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from framework.checkpoint.store import CheckpointStore, steps_in
from framework.core import directives as ask
from framework.core.errors import ConfigError, RunError
from framework.engine.run import Run
from framework.terminal.console import FILE_ONLY

log = logging.getLogger(__name__)
Answers = Sequence[tuple[str, ask.Directive]]
_ABOUT_THE_UPDATE = (ask.Skip, ask.HoldSchedule, ask.OverrideClipping, ask.DropGradients)
_SHOWN = 20


@dataclass(frozen=True)
class Orders:
    """For the update in hand."""

    skip: str | None = None
    hold: bool = False
    clipping: ask.OverrideClipping | None = None
    changed: bool = False  # a hyperparameter


class Steering:
    def __init__(self, run: Run, checkpoints: CheckpointStore):
        self.run, self.checkpoints = run, checkpoints
        # What the loop is to do after this step.
        self.save = self.evaluate = False
        self.keepers: list[str] = []
        self.roll_back: ask.RollBack | None = None
        self._between_steps: list[tuple[str, Any]] = []
        self._count = 0

    @property
    def pending(self) -> bool:
        return self.save or self.evaluate or self.roll_back is not None

    def during_update(self, orders: Orders, *, clipped: bool) -> Orders:
        answers = self.run.listeners.collect()
        self._check(answers, (ask.OverrideClipping,) if clipped else ())
        for name, directive in answers:
            if isinstance(directive, ask.Skip):
                orders = replace(orders, skip=f"{name}: {directive.reason}")
            elif isinstance(directive, ask.HoldSchedule):
                orders = replace(orders, hold=True)
            elif isinstance(directive, ask.OverrideClipping):
                orders = replace(orders, clipping=directive)
            elif isinstance(directive, ask.DropGradients):
                self.run.gradients.drop(self.run.catalog.select(directive.patterns))
            elif isinstance(directive, ask.Set) and self.run.live.reshapes_the_run(directive.key):
                self._between_steps.append((directive.key, directive.value))
            else:
                orders = replace(orders, changed=orders.changed or isinstance(directive, ask.Set))
                self._carry_out(name, directive)
            self._log(name, directive, self.run.progress.step + 1)
        return orders

    def after_step(self) -> None:
        while self._between_steps:
            self.run.live.set(*self._between_steps.pop(0))
        if self.run.listeners.heard:
            self.follow(self.run.listeners.collect())

    def follow(self, answers: Answers) -> None:
        """Between steps. Raises RunError, with nothing changed, if any of the directives is refused."""
        self._check(answers, _ABOUT_THE_UPDATE)
        for name, directive in answers:
            self._carry_out(name, directive)
            self._log(name, directive, self.run.progress.step)

    def _carry_out(self, name: str, directive: ask.Directive) -> None:
        if isinstance(directive, ask.Set):
            self.run.live.set(directive.key, directive.value)
        elif isinstance(directive, ask.Stop):
            self.run.stopped = f"{name}: {directive.reason}"
        elif isinstance(directive, ask.Evaluate):
            self.evaluate = True
        elif isinstance(directive, ask.Save):
            self.save = True
            self.keepers += [name] * directive.keep
        elif isinstance(directive, ask.RollBack):
            self.roll_back = directive
        else:
            raise RunError(f"{name} returned {directive!r}, which the loop does not know.")

    def _check(self, answers: Answers, too_late: tuple[type, ...]) -> None:
        claims: dict[str, tuple[str, Any]] = {}
        for name, directive in answers:
            try:
                if isinstance(directive, too_late):
                    raise ConfigError("The moment for it has passed. Return it from on_gradients_unscaled.")
                decided = self._claims(directive)
            except ConfigError as error:
                raise RunError(f"{name} asked for {_describe(directive)}, which is refused. {error}") from error
            for matter, value in decided.items():
                rival, theirs = claims.setdefault(matter, (name, value))
                if theirs != value:
                    raise RunError(f"{rival} and {name} conflict over {matter}: {theirs!r} against {value!r}.")

    def _claims(self, directive: ask.Directive) -> dict[str, Any]:
        """Check one directive, and say what it decides that another could decide otherwise."""
        if isinstance(directive, ask.Set):
            key, value = directive.key, self.run.live.checked(directive.key, directive.value)
            return {f"{key[:-1]}1": value[0], f"{key[:-1]}2": value[1]} if key.endswith("betas") else {key: value}
        if isinstance(directive, ask.OverrideClipping):
            limit = directive.max_norm
            if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
                raise ConfigError("max_norm must be above 0, or None.")
            return {"clipping": limit}
        if isinstance(directive, ask.DropGradients):
            self.run.catalog.select(directive.patterns)
        if isinstance(directive, ask.RollBack):
            self.checkpoints.wait()  # a save in flight adds one and prunes another, and ranks must agree
            kept = self.run.world.broadcast_from_rank0(lambda: steps_in(self.checkpoints.directory))
            if not kept or (directive.step is not None and directive.step not in kept):
                raise ConfigError(f"There is no such checkpoint. Those kept are of the steps {kept}.")
            return {"rolling back": directive.step}
        return {}

    def _log(self, name: str, directive: Any, step: int) -> None:
        self._count += 1
        quiet = isinstance(directive, ask.Skip | ask.Save) or (
            self._count > _SHOWN and not isinstance(directive, ask.Stop | ask.RollBack)
        )
        log.info(
            "step %d  %s: %s (%s)",
            step,
            name,
            _describe(directive),
            directive.reason,
            extra=FILE_ONLY if quiet else None,
        )


def _describe(directive: Any) -> str:
    if isinstance(directive, ask.Set):
        return f"{directive.key}={directive.value}"
    details = [f"{each.name}={getattr(directive, each.name)!r}" for each in fields(directive) if each.name != "reason"]
    return " ".join([type(directive).__name__, *details])
