"""What callbacks and control requests ask for. Directives that arrive together are applied all or none."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from framework.checkpoint.store import CheckpointStore
from framework.core.catalog import Catalog, ParameterInfo
from framework.core.directives import (
    RUN_KEYS,
    Actions,
    Directive,
    DropGradients,
    Evaluate,
    HoldSchedule,
    OverrideClipping,
    RollBack,
    Save,
    Set,
    Skip,
    Stop,
)
from framework.core.errors import ConfigError, RunError
from framework.engine.counters import Counters
from framework.engine.hyperparameters import LiveHyperparameters
from framework.terminal.console import FILE_ONLY

log = logging.getLogger(__name__)
_ABOUT_ONE_UPDATE = (Skip, HoldSchedule, OverrideClipping, DropGradients)
_MOST_SHOWN = 20  # After these, the terminal shows only stops and roll-backs.


class Asked(NamedTuple):
    """A directive, and who asked for it."""

    name: str
    directive: Directive


@dataclass(frozen=True)
class UpdateDirectives:
    """What callbacks ask of the update that is being made. In `a | b`, `b` was asked later."""

    skip_reason: str | None = None
    hold_schedule: bool = False
    clipping: OverrideClipping | None = None
    dropped: frozenset[ParameterInfo] = frozenset()
    changed_hyperparameters: bool = False

    def __or__(self, later: "UpdateDirectives") -> "UpdateDirectives":
        return UpdateDirectives(
            skip_reason=later.skip_reason or self.skip_reason,
            hold_schedule=self.hold_schedule or later.hold_schedule,
            clipping=later.clipping or self.clipping,
            dropped=self.dropped | later.dropped,
            changed_hyperparameters=self.changed_hyperparameters or later.changed_hyperparameters,
        )


@dataclass
class Directives:
    """Checks directives, passes changes on to the hyperparameters, and keeps the rest until the loop drains them.

    Every rank must be given the same directives.
    """

    hyperparameters: LiveHyperparameters
    catalog: Catalog
    counters: Counters
    store: CheckpointStore
    purpose: str  # It stands for what the run was asked to do. A saved stop holds only while it stays the same.

    def __post_init__(self) -> None:
        self.pending: Actions | None = None  # what the loop is to do after this step, if anything was asked
        self.stop_reason: str | None = None  # why the run is to end early
        self._deferred: list[Asked] = []  # changes that cannot be made in the middle of a step
        self._logged = 0

    def drain(self) -> Actions:
        """Hand over what has been asked for since the last call."""
        actions = self.pending or Actions()
        self.pending = None
        return actions

    def add(self, actions: Actions) -> None:
        """Have the loop do these things after this step. Even with none, it then looks at what is due."""
        self.pending = self.drain() | actions

    def submit(self, all_asked: Sequence[Asked]) -> None:
        """Take directives between steps. If any is refused, this raises `RunError` and changes nothing."""
        self._check(all_asked, too_late=_ABOUT_ONE_UPDATE)
        for asked in all_asked:
            self._apply(asked)
            self._log(asked, self.counters.step)

    def submit_in_update(self, all_asked: Sequence[Asked], *, clipped: bool) -> UpdateDirectives:
        """Take directives in the middle of an update, and return those that concern the update itself."""
        self._check(all_asked, too_late=(OverrideClipping,) if clipped else ())
        update = UpdateDirectives()
        for asked in all_asked:
            match asked.directive:
                case Skip(reason):
                    update |= UpdateDirectives(skip_reason=f"{asked.name}: {reason}")
                case HoldSchedule():
                    update |= UpdateDirectives(hold_schedule=True)
                case OverrideClipping() as clipping:
                    update |= UpdateDirectives(clipping=clipping)
                case DropGradients(patterns):
                    update |= UpdateDirectives(dropped=frozenset(self.catalog.select(patterns)))
                case Set(key) if key in RUN_KEYS:
                    self._deferred.append(asked)
                case directive:
                    self._apply(asked)
                    update |= UpdateDirectives(changed_hyperparameters=isinstance(directive, Set))
            self._log(asked, self.counters.step + 1)
        return update

    def apply_deferred(self) -> None:
        """Make the changes that had to wait for the end of the step, such as that of the batch size."""
        while self._deferred:
            self._apply(self._deferred.pop(0))

    def _apply(self, asked: Asked) -> None:
        actions = Actions()
        match asked.directive:
            case Set(key, value):
                self.hyperparameters.set(key, value)
            case Stop(reason):
                self.stop_reason = f"{asked.name}: {reason}"
            case Evaluate():
                actions = Actions(evaluate=True)
            case Save(keep=keep):
                actions = Actions(save=True, pin_for=(asked.name,) if keep else ())
            case RollBack(step=step):
                actions = Actions(roll_back=self.store.latest_weights_step() if step is None else step)
            case unknown:
                raise RunError(f"{asked.name} returned {unknown!r}, which the loop does not know.")
        self.add(actions)

    def _check(self, all_asked: Sequence[Asked], too_late: tuple[type[Directive], ...]) -> None:
        """Refuse a directive that is wrong or comes too late, and two that contradict each other."""
        decisions: dict[str, tuple[str, Any]] = {}  # for each subject, who decided it first, and how
        for name, directive in all_asked:
            try:
                if isinstance(directive, too_late):
                    raise ConfigError("The moment for it has passed. Return it from on_gradients_unscaled.")
                decided = self._check_one(directive)
            except ConfigError as error:
                raise RunError(f"{name} asked for {_describe(directive)}, which is refused. {error}") from error
            for subject, value in decided.items():
                rival, theirs = decisions.setdefault(subject, (name, value))
                if theirs != value:
                    raise RunError(f"{rival} and {name} conflict over {subject}: {theirs!r} against {value!r}.")

    def _check_one(self, directive: Directive) -> dict[str, Any]:
        """Check one directive, and return what it decides that another could decide otherwise."""
        match directive:
            case Set(key, value):
                checked = self.hyperparameters.checked(key, value)
                if key.endswith("betas"):
                    return {f"{key.removesuffix('s')}{number}": beta for number, beta in enumerate(checked, 1)}
                return {key: checked}
            case OverrideClipping(limit):
                if limit is not None and not (isinstance(limit, int | float) and 0 < limit < math.inf):
                    raise ConfigError("max_norm must be above 0, or None.")
                return {"clipping": limit}
            case DropGradients(patterns):
                self.catalog.select(patterns)
            case RollBack(step=step):
                kept = self.store.steps()
                if not kept or (step is not None and step not in kept):
                    raise ConfigError(f"There is no such checkpoint. Those kept are of the steps {kept}.")
                return {"rolling back": step}
        return {}

    def _log(self, asked: Asked, step: int) -> None:
        self._logged += 1
        directive: Any = asked.directive
        routine = isinstance(directive, Skip | Save)
        shown = isinstance(directive, Stop | RollBack) or (not routine and self._logged <= _MOST_SHOWN)
        line = f"step {step}  {asked.name}: {_describe(directive)} ({directive.reason})"
        log.info("%s", line, extra=None if shown else FILE_ONLY)

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self.stop_reason and (self.stop_reason, self.purpose)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["stopped"]:
            reason, purpose = state["stopped"]
            self.stop_reason = reason if purpose == self.purpose else None


def _describe(directive: Directive) -> str:
    if isinstance(directive, Set):
        return f"{directive.key}={directive.value}"
    details = [f"{each.name}={getattr(directive, each.name)!r}" for each in fields(directive) if each.name != "reason"]
    return " ".join([type(directive).__name__, *details])
