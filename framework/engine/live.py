"""Hyperparameters that can change while a run goes on."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from framework.core.errors import nearest, require, require_choice, require_count
from framework.data import AutoAccumulation, FixedAccumulation
from framework.data.accumulation import Accumulation

if TYPE_CHECKING:
    from framework.engine.run import Run

log = logging.getLogger(__name__)
_BELOW_1 = 1 - 1e-9
GROUP_BOUNDS = {
    "lr_scale": (0.0, 100.0),
    "weight_decay": (0.0, 10.0),
    "beta1": (0.0, _BELOW_1),
    "beta2": (0.0, _BELOW_1),
    "eps": (1e-30, 1.0),
    "momentum": (0.0, _BELOW_1),
    "clip_norm": (1e-12, 1e12),
    "dropout": (0.0, 0.95),
}
BOUNDS = {**GROUP_BOUNDS, "accumulation": (1, 2**16), "batch_size": (1, 2**24)}
_OF_THE_RUN = ("accumulation", "batch_size", "duration")
_IN_OPTIMIZER = {"weight_decay": "weight_decay", "eps": "eps", "momentum": "momentum"}
_IN_OPTIMIZER |= dict.fromkeys(("betas", "beta1", "beta2"), "betas")


def check_bounds(bounds: Mapping[str, Sequence[float]], key: str = "bounds") -> None:
    for name, pair in bounds.items():
        require_choice(f"The key in {key}", name, BOUNDS)
        numbers = isinstance(pair, list | tuple) and all(isinstance(each, int | float) for each in pair)
        require(numbers and len(pair) == 2 and pair[0] <= pair[1], f"{key}.{name} must be [lowest, highest].")


class Live:
    """A key is a name such as `lr_scale`, for all groups, or `GROUP.NAME`. A later change wins."""

    def __init__(self, run: Run):
        check_bounds(run.settings.bounds)
        self.run, self.bounds = run, {**BOUNDS, **run.settings.bounds}
        self.values: dict[str, Any] = {}
        self.fitting: int | None = None  # the microbatch that accumulation=auto has come down to
        self.clip_norm: float | None = None
        self.group_clip_norms: dict[int, float] = {}
        self._built_with: dict[Any, float] = {}  # the dropout layers that have been changed

    @property
    def batch_size(self) -> int:
        return self.values.get("batch_size", self.run.data.batch_size)

    @property
    def accumulation(self) -> Accumulation:
        configured = self.run.settings.accumulation
        if self.fitting and isinstance(configured, AutoAccumulation):
            return AutoAccumulation(self.fitting)
        return FixedAccumulation(self.values["accumulation"]) if "accumulation" in self.values else configured

    @staticmethod
    def reshapes_the_run(key: str) -> bool:
        return key in _OF_THE_RUN

    def _targets(self, key: str) -> tuple[str, list[int]]:
        """The name, and the groups that the key reaches."""
        group, _, name = key.rpartition(".")
        groups, setting = self.run.optimizers.groups, _IN_OPTIMIZER.get(name)
        chosen = [n for n, each in enumerate(groups) if group in ("", each.name, *each.name.split("+"))]
        return name, [n for n in chosen if setting is None or setting in groups[n].settings]

    def checked(self, key: str, value: Any) -> Any:
        """The value as it would be set. Changes nothing."""
        group, _, name = str(key).rpartition(".")
        require(group or name == key, f"{key} names no group. Write {name} or GROUP.{name}.")
        known = [*GROUP_BOUNDS, "betas", *(() if group else _OF_THE_RUN)]
        hint = "Did you mean lr_scale?" if name == "lr" else nearest(name, known)
        require(name in known, f"{key} cannot be changed while running. {hint}")
        if name == "duration":
            return self._checked_duration(value)
        if name == "betas":
            require(isinstance(value, list | tuple) and len(value) == 2, f"{key} takes two numbers, as [0.9,0.95].")
            return [self.checked(key[:-1] + str(number), each) for number, each in enumerate(value, 1)]
        low, high = self.bounds[name]
        within = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
        require(within, f"{key} must be a number from {low:g} to {high:g}, not {value!r}.")
        if name in _OF_THE_RUN:
            require_count(key, value)
            self._check_division(name, value)
            return value
        if group:
            names = {part for each in self.run.optimizers.groups for part in (each.name, *each.name.split("+"))}
            require_choice("The group", group, names)
        targets = self._targets(key)[1]
        require(targets, f"The optimizer has no {_IN_OPTIMIZER.get(name)}.")
        require(name != "dropout" or self._dropouts(targets), f"{key}: there is no dropout layer to change.")
        return float(value)

    def _checked_duration(self, value: Any) -> str:
        run, trial = self.run, copy.copy(self.run.timeline)
        trial.set_duration(value)
        require(trial.total.unit == run.timeline.total.unit, f"The run is measured in {run.timeline.total.unit}.")
        require(trial.position(trial.total.counter) <= trial.end, f"The run is already past {value}.")
        if not run.rates.driven:
            run.rates.schedule.plan(trial)
        return str(value)

    def _check_division(self, name: str, value: int) -> None:
        run = self.run
        if name == "accumulation":
            require(not self.fitting, "Memory has run out before, so accumulation=auto decides the microbatches.")
        elif getattr(run.feed.source, "divides_itself", False):
            require(value >= run.layout.data_ranks, "batch_size must be at least the number of ranks.")
        elif run.data.drop_last:
            require(value <= (run.feed.source.length or math.inf), "With drop_last, no batch would be that large.")

    def _dropouts(self, targets: list[int]) -> list[Any]:
        """A dropout layer belongs to the group of the weight before it."""
        names = {self.run.optimizers.groups[number].name for number in targets}
        everything = len(targets) == len(self.run.optimizers.groups)
        groups = {entry.parameter: entry.group for entry in self.run.catalog}
        found, group = [], None
        for module in self.run.model.modules():
            group = next((groups[parameter] for parameter in module.parameters(recurse=False)), group)
            if isinstance(module, nn.modules.dropout._DropoutNd) and (everything or group in names):
                found.append(module)
        return found

    def set(self, key: str, value: Any) -> None:
        self.run.ledger.settle()
        self.values.pop(key, None)
        self.values[key] = self.checked(key, value)
        self.apply()

    def apply(self) -> None:
        """Make the run agree with `values`. All steps must be settled."""
        run = self.run
        end = run.timeline.total
        run.timeline.set_duration(self.values.get("duration", run.stage.duration))
        if run.timeline.total != end:
            run.rates.plan()
        run.feed.redivide(run.division())
        run.rates.pace = self.batch_size / run.data.batch_size if run.timeline.total.counter == "data" else 1.0
        run.rates.scales = [1.0] * len(run.optimizers.groups)
        self.clip_norm, self.group_clip_norms = None, {}
        for module, share in self._built_with.items():  # in another stage, a key may reach other layers
            module.p = share
        for key, value in self.values.items():
            name, targets = self._targets(key)
            if name == "lr_scale":
                for number in targets:
                    run.rates.scales[number] = value
            elif key == "clip_norm":
                self.clip_norm, self.group_clip_norms = value, {}
            elif name == "clip_norm":
                self.group_clip_norms |= dict.fromkeys(targets, value)
            elif name == "dropout":
                for module in self._dropouts(targets):
                    self._built_with.setdefault(module, module.p)
                    module.p = value
        self.reassert()
        run.rates.refresh()

    def reassert(self) -> None:
        """Write the optimizer's settings, which a torch scheduler may have overwritten."""
        for key, value in self.values.items():
            name, targets = self._targets(key)
            for number in targets if name in _IN_OPTIMIZER else ():
                settings = self.run.optimizers.groups[number].settings
                if name in ("beta1", "beta2"):
                    first, second = settings["betas"]
                    settings["betas"] = (value, second) if name == "beta1" else (first, value)
                else:
                    settings[name] = tuple(value) if name == "betas" else value

    def current(self, name: str, group: int) -> float:
        """A group's value now. NaN where it has none."""
        settings = self.run.optimizers.groups[group].settings
        if name == "lr_scale":
            return self.run.rates.scales[group]
        if name == "clip_norm":
            configured = getattr(self.run.settings.clipping, "max_norm", math.nan)
            return self.group_clip_norms.get(group, self.clip_norm or configured)
        if name == "dropout":
            return next((module.p for module in self._dropouts([group])), math.nan)
        if name in ("beta1", "beta2"):
            return settings.get("betas", (math.nan, math.nan))[name == "beta2"]
        return float(settings.get(name, math.nan))

    def end_stage(self) -> None:
        for key in ("duration", "batch_size"):
            self.values.pop(key, None)

    def _configured(self, key: str) -> str:
        run = self.run
        name, targets = self._targets(key)
        if name in _IN_OPTIMIZER:
            return repr([run.optimizers.initial[number][_IN_OPTIMIZER[name]] for number in targets])
        own: dict[str, Any] = {"duration": run.stage.duration, "batch_size": run.data.batch_size}
        own |= {"accumulation": getattr(run.settings.accumulation, "steps", None)}
        return repr(own.get(name, getattr(run.settings.clipping, "max_norm", None) if name == "clip_norm" else None))

    def state_dict(self) -> dict[str, Any]:
        return {
            "values": {key: (value, self._configured(key)) for key, value in self.values.items()},
            "fitting": self.fitting,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A setting that the config has changed since is the newer wish, so it ends the live change."""
        self.fitting, self.values = state["fitting"], {}
        for key, (value, configured) in state["values"].items():
            if configured == self._configured(key):
                self.values[key] = value
            else:
                log.info("The live change %s=%s ends, because the config has changed that setting.", key, value)
        self.apply()
