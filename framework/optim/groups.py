"""Sorting parameters into groups, and building the optimizers that update them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from framework.compat.pytorch import optimizers_without_dynamo
from framework.core.catalog import KINDS, Catalog, ParameterInfo, as_list
from framework.core.errors import ConfigError, require, require_choice, suggest

Factory = Callable[..., Optimizer]  # an optimizer's class, or a partial of one
Rules = Mapping[str, Mapping[str, Any] | None]  # the setting `optimizer.groups`; a rule that is None is switched off

NO_DECAY = {"kinds": ["bias", "norm"], "weight_decay": 0.0}
_RULE_KEYS = ("match", "kinds", "optimizer")  # Every other key of a rule is a setting of the optimizer.


@dataclass(eq=False)
class Group:
    """One of an optimizer's parameter groups, with the trainable parameters of it that this rank holds."""

    name: str  # the names of the rules that apply, joined by +, or "default"
    optimizer: Optimizer
    index: int  # its place in `optimizer.param_groups`
    entries: list[ParameterInfo]
    parameters: list[nn.Parameter]

    @property
    def settings(self) -> dict[str, Any]:
        """torch's dict for the group. Its `lr` is the base rate, without the phase schedule and the live scale."""
        return self.optimizer.param_groups[self.index]


class _PlannedGroup(NamedTuple):
    name: str
    entries: list[ParameterInfo]
    settings: dict[str, Any]


def construct(factory: Factory, groups: list[dict[str, Any]], key: str = "optimizer") -> Optimizer:
    """Build an optimizer, and report what it refuses as an error in the setting `key`."""
    try:
        with optimizers_without_dynamo():
            optimizer = factory(groups)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key}: {error}") from error
    require(isinstance(optimizer, Optimizer), f"{key} must be a torch.optim.Optimizer.")
    return optimizer


def check_rules(factory: Factory, rules: Rules) -> None:
    """Refuse wrong settings without needing a model. torch checks an optimizer's settings, but not a group's."""
    stand_in = nn.Parameter(torch.zeros(1, 1))
    construct(factory, [{"params": [stand_in]}])
    for name, rule in rules.items():
        if rule is None:
            continue
        key = f"optimizer.groups.{name}"
        require(isinstance(rule, Mapping), f"{key} must be a mapping of settings, such as {{lr: 1e-4}}.")
        for kind in as_list(rule.get("kinds")):
            require_choice(f"{key}.kinds", kind, KINDS)
        optimizer = construct(rule.get("optimizer") or factory, [{"params": [stand_in]}], key)
        for setting, value in _optimizer_settings(rule).items():
            if setting not in optimizer.defaults:
                hint = suggest(setting, [*optimizer.defaults, *_RULE_KEYS])
                raise ConfigError(f"{key}.{setting} is not a setting of {type(optimizer).__name__}. {hint}")
            if isinstance(optimizer.defaults[setting], int | float):
                require(isinstance(value, int | float) and value >= 0, f"{key}.{setting} cannot be {value!r}.")


def build_groups(catalog: Catalog, optimizer: Factory | Optimizer, rules: Rules) -> list[Group]:
    """Build the groups of the trainable parameters and their optimizers, and note each entry's group in the catalog.

    A parameter gets the settings of every rule that selects it. Where they clash, the later rule wins.
    """
    require(any(entry.parameter.requires_grad for entry in catalog), "The model has no trainable parameters.")
    if isinstance(optimizer, Optimizer):
        require(not rules, "Give groups with an optimizer class or partial, not with a finished optimizer.")
        return _adopt(catalog, optimizer)
    check_rules(optimizer, rules)
    groups = []
    for factory, plans in _plan_groups(catalog, optimizer, rules).items():
        parameters = [[entry.parameter for entry in plan.entries] for plan in plans]
        built = construct(factory, [{**plan.settings, "params": list(own)} for plan, own in zip(plans, parameters)])
        for index, plan in enumerate(plans):
            groups.append(Group(plan.name, built, index, plan.entries, parameters[index]))
    return groups


def _plan_groups(catalog: Catalog, default: Factory, rules: Rules) -> dict[Factory, list[_PlannedGroup]]:
    """Make a group of the parameters that the same rules select, and list the groups under their optimizer."""
    active = {name: rule for name, rule in rules.items() if rule is not None}
    selected = {name: _select(catalog, name, rule) for name, rule in active.items()}
    members: dict[tuple[str, ...], list[ParameterInfo]] = {}
    for entry in catalog:
        entry.group = None
        if entry.parameter.requires_grad:
            names = tuple(name for name in active if entry in selected[name])
            members.setdefault(names, []).append(entry)

    planned: dict[Factory, list[_PlannedGroup]] = {}
    for names in sorted(members, key=lambda names: [list(active).index(name) for name in names]):
        group_name = "+".join(names) or "default"
        for entry in members[names]:
            entry.group = group_name
        merged = {key: value for name in names for key, value in active[name].items()}
        held = [entry for entry in members[names] if entry.held]
        plan = _PlannedGroup(group_name, held, _optimizer_settings(merged))
        planned.setdefault(merged.get("optimizer") or default, []).append(plan)
    return planned


def _optimizer_settings(rule: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in rule.items() if key not in _RULE_KEYS}


def _select(catalog: Catalog, name: str, rule: Mapping[str, Any]) -> set[ParameterInfo]:
    """Return the entries that `match` names, and those of the `kinds`. With neither, the rule's name is the pattern."""
    kinds = as_list(rule.get("kinds"))
    patterns = rule.get("match", None if kinds else str(name))
    matched = set(catalog.select(patterns, f"optimizer.groups.{name}"))
    return matched | {entry for entry in catalog if entry.kind in kinds}


def _adopt(catalog: Catalog, optimizer: Optimizer) -> list[Group]:
    """Return the groups of an optimizer that the user has built, and freeze the parameters that it lacks."""
    entry_of = {id(entry.parameter): entry for entry in catalog}
    groups = []
    for index, settings in enumerate(optimizer.param_groups):
        require(
            all(id(parameter) in entry_of for parameter in settings["params"]),
            "The optimizer holds parameters that are not the placed model's, so it would update nothing. "
            "Give a partial instead, such as functools.partial(torch.optim.AdamW, lr=1e-3).",
        )
        name = settings.get("name", f"group{index}" if index else "default")
        entries = [entry_of[id(parameter)] for parameter in settings["params"] if parameter.requires_grad]
        for entry in entries:
            entry.group = name
        groups.append(Group(name, optimizer, index, entries, [entry.parameter for entry in entries]))
    # A parameter that no optimizer updates would never have its gradient cleared.
    for entry in catalog:
        if entry.group is None:
            entry.parameter.requires_grad_(False)
    return groups
