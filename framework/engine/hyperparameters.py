"""Hyperparameters that can change while a run goes on."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.compat.pytorch import is_dropout
from framework.core.catalog import Catalog
from framework.core.directives import BOUNDS, GROUP_BOUNDS, RUN_KEYS, name_in
from framework.core.errors import require, require_choice, require_count, suggest
from framework.data import AutoAccumulation, FixedAccumulation
from framework.data.batch_split import Accumulation
from framework.engine.stages import ActiveStage, split_among
from framework.optim import Schedule
from framework.optim.groups import Group
from framework.parallel.strategy import ParallelStrategy

log = logging.getLogger(__name__)
_OPTIMIZER_KEYS = {  # where a torch parameter group keeps each
    "weight_decay": "weight_decay",
    "eps": "eps",
    "momentum": "momentum",
    "betas": "betas",
    "beta1": "betas",
    "beta2": "betas",
}


@dataclass(kw_only=True)
class LiveHyperparameters:
    """Keeps the changes that have been made to a running run, and writes them into the current stage's parts.

    A key is a name such as `lr_scale`, for all parameter groups, or `GROUP.NAME` for one. A later change wins.
    """

    stage: ActiveStage
    strategy: ParallelStrategy
    catalog: Catalog
    configured_accumulation: Accumulation
    configured_clip_norm: float | None
    bounds: Mapping[str, Sequence[float]]  # the user's limits, to which the default ones are added

    def __post_init__(self) -> None:
        self.bounds = {**BOUNDS, **self.bounds}
        self.changes: dict[str, Any] = {}  # by key, in the order in which they were set
        self.clip_norm: float | None = None  # a live global norm, which replaces the configured clipping
        self.group_clip_norms: dict[int, float] = {}  # the live norms of single groups, by their numbers
        self.fitted_microbatch: int | None = None  # the size that `accumulation=auto` has come down to
        self._configured_dropout: dict[Any, float] = {}  # of the dropout layers that have been changed

    @property
    def batch_size(self) -> int:
        """The global batch size in use."""
        return self.changes.get("batch_size", self.stage.data.batch_size)

    @property
    def accumulation(self) -> Accumulation:
        """The accumulation in use."""
        if self.fitted_microbatch and isinstance(self.configured_accumulation, AutoAccumulation):
            return AutoAccumulation(self.fitted_microbatch)
        if "accumulation" in self.changes:
            return FixedAccumulation(self.changes["accumulation"])
        return self.configured_accumulation

    @property
    def _groups(self) -> list[Group]:
        return self.stage.optimizers.groups

    def value_in(self, group: str, name: str) -> float:
        """A hyperparameter's value in the group with this name, or NaN if there is none."""
        number = next((number for number, each in enumerate(self._groups) if each.name == group), None)
        if number is None:
            return math.nan
        settings = self._groups[number].settings
        if name == "lr_scale":
            return self.stage.learning_rates.scales[number]
        if name == "clip_norm":
            return self.group_clip_norms.get(number, self.clip_norm or self.configured_clip_norm or math.nan)
        if name == "dropout":
            return next((layer.p for layer in self._dropout_layers([number])), math.nan)
        if name in ("beta1", "beta2"):
            beta1, beta2 = settings.get("betas", (math.nan, math.nan))[:2]
            return beta1 if name == "beta1" else beta2
        return float(settings.get(name, math.nan))

    def checked(self, key: str, value: Any) -> Any:
        """The value as `set` would store it. This changes nothing, and raises `ConfigError` where `set` would."""
        group, _, name = str(key).rpartition(".")
        require(group or name == key, f"{key} names no group. Write {name} or GROUP.{name}.")
        known = [*GROUP_BOUNDS, "betas", *(() if group else RUN_KEYS)]
        hint = "Did you mean lr_scale?" if name == "lr" else suggest(name, known)
        require(name in known, f"{key} cannot be changed while running. {hint}")
        if name == "duration":
            self._check_duration(value)
            return str(value)
        if name == "betas":
            require(isinstance(value, list | tuple) and len(value) == 2, f"{key} takes two numbers, as [0.9,0.95].")
            return [self.checked(f"{key.removesuffix('s')}{number}", beta) for number, beta in enumerate(value, 1)]

        low, high = self.bounds[name]
        within = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high
        require(within, f"{key} must be a number from {low:g} to {high:g}, not {value!r}.")
        if name in RUN_KEYS:
            require_count(key, value)
            self._check_split(name, value)
            return value
        if group:
            require_choice("The group", group, {alias for each in self._groups for alias in _names_of(each)})
        reached = self._groups_reached(key)
        require(reached, f"The optimizer has no {_OPTIMIZER_KEYS.get(name)}.")
        require(name != "dropout" or self._dropout_layers(reached), f"{key}: there is no dropout layer to change.")
        return float(value)

    def _check_duration(self, value: Any) -> None:
        timeline = self.stage.timeline
        trial = copy.copy(timeline)
        trial.set_duration(value)
        require(trial.total.unit == timeline.total.unit, f"The run is measured in {timeline.total.unit}.")
        require(trial.position(trial.total.counter) <= trial.end, f"The run is already past {value}.")
        if isinstance(schedule := self.stage.learning_rates.schedule, Schedule):
            schedule.plan(trial)

    def _check_split(self, name: str, value: int) -> None:
        source = self.stage.loader.source
        if name == "accumulation":
            fitted = self.fitted_microbatch
            require(not fitted, "Memory has run out before, so accumulation=auto decides the microbatches.")
        elif getattr(source, "divides_itself", False):
            require(value >= self.strategy.data_ranks, "batch_size must be at least the number of ranks.")
        elif self.stage.data.drop_last:
            require(value <= (source.length or math.inf), "With drop_last, no batch would be that large.")

    def _groups_reached(self, key: str) -> list[int]:
        """The numbers of the groups that a key names, without those whose optimizer lacks the setting."""
        group, _, name = key.rpartition(".")
        setting = _OPTIMIZER_KEYS.get(name)
        return [
            number
            for number, each in enumerate(self._groups)
            if (not group or group in _names_of(each)) and (setting is None or setting in each.settings)
        ]

    def _dropout_layers(self, numbers: list[int]) -> list[Any]:
        """The dropout layers of these groups. A layer belongs to the group of the weight before it."""
        wanted = {self._groups[number].name for number in numbers}
        all_groups = len(numbers) == len(self._groups)
        group_of = {entry.parameter: entry.group for entry in self.catalog}
        layers = []
        group = None
        for module in self.strategy.model.modules():
            group = next((group_of[parameter] for parameter in module.parameters(recurse=False)), group)
            if is_dropout(module) and (all_groups or group in wanted):
                layers.append(module)
        return layers

    def set(self, key: str, value: Any) -> None:
        """Change a hyperparameter from now on."""
        checked = self.checked(key, value)
        self.changes.pop(key, None)  # The key moves to the end, where it wins over earlier changes.
        self.changes[key] = checked
        self._apply()

    def halve_microbatches(self) -> bool:
        """Make the microbatches smaller after memory has run out. Returns whether that is allowed and possible."""
        size = self.stage.loader.split.micro_size
        if not isinstance(self.configured_accumulation, AutoAccumulation) or size == 1:
            return False
        self.fitted_microbatch = size // 2
        self._apply_split()
        return True

    def enter_stage(self, stage: ActiveStage) -> None:
        """Carry the changes into the next stage, except those that were about the last one's length and batches."""
        self.stage = stage
        self.changes.pop("duration", None)
        self.changes.pop("batch_size", None)
        self._apply()

    def _apply(self) -> None:
        """Make the stage's parts agree with `changes`."""
        stage = self.stage
        old_length = stage.timeline.total
        stage.timeline.set_duration(self.changes.get("duration", stage.duration))
        if stage.timeline.total != old_length:
            stage.learning_rates.plan()
        self._apply_split()

        # Start from the configured values, because in another stage a key may reach other groups.
        scales = [1.0] * len(self._groups)
        self.clip_norm = None
        self.group_clip_norms = {}
        for layer, probability in self._configured_dropout.items():
            layer.p = probability
        for key, value in self.changes.items():
            reached = self._groups_reached(key)
            if name_in(key) == "lr_scale":
                for number in reached:
                    scales[number] = value
            elif key == "clip_norm":
                self.clip_norm = value
                self.group_clip_norms = {}
            elif name_in(key) == "clip_norm":
                self.group_clip_norms |= dict.fromkeys(reached, value)
            elif name_in(key) == "dropout":
                for layer in self._dropout_layers(reached):
                    self._configured_dropout.setdefault(layer, layer.p)
                    layer.p = value
        self.write_to_optimizers()
        # Where the length is in epochs, a larger batch covers more of the schedule with each update.
        pace = self.batch_size / stage.data.batch_size if stage.timeline.total.counter == "data" else 1.0
        stage.learning_rates.set_scales(scales, pace)

    def _apply_split(self) -> None:
        self.stage.loader.set_split(split_among(self.strategy, self.batch_size, self.accumulation))

    def write_to_optimizers(self) -> None:
        """Write the changes that live in torch's parameter groups."""
        for key, value in self.changes.items():
            name = name_in(key)
            if name not in _OPTIMIZER_KEYS:
                continue
            for number in self._groups_reached(key):
                settings = self._groups[number].settings
                if name in ("beta1", "beta2"):
                    beta1, beta2 = settings["betas"]
                    settings["betas"] = (value, beta2) if name == "beta1" else (beta1, value)
                else:
                    settings[name] = tuple(value) if name == "betas" else value

    def _configured(self, key: str) -> str:
        """What the config says about a key, as text that a checkpoint can compare."""
        name = name_in(key)
        if name in _OPTIMIZER_KEYS:
            initial = self.stage.optimizers.initial
            return repr([initial[number][_OPTIMIZER_KEYS[name]] for number in self._groups_reached(key)])
        values = {
            "duration": self.stage.duration,
            "batch_size": self.stage.data.batch_size,
            "accumulation": getattr(self.configured_accumulation, "steps", None),
            "clip_norm": self.configured_clip_norm,
        }
        return repr(values.get(name))

    def state_dict(self) -> dict[str, Any]:
        values = {key: (value, self._configured(key)) for key, value in self.changes.items()}
        return {"values": values, "fitting": self.fitted_microbatch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the config has changed a setting since the save, that is the later change, and it wins."""
        self.fitted_microbatch = state["fitting"]
        self.changes = {}
        for key, (value, configured) in state["values"].items():
            if configured == self._configured(key):
                self.changes[key] = value
            else:
                log.info("The live change %s=%s ends, because the config has changed that setting.", key, value)
        self._apply()


def _names_of(group: Group) -> list[str]:
    """A group that several rules apply to, such as `head+no_decay`, also answers to each rule's name."""
    return [group.name, *group.name.split("+")]
