"""Sorting parameters into groups, and building the optimizers that serve them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from framework.core.catalog import KINDS, Catalog, ParameterInfo, as_list
from framework.core.errors import ConfigError, nearest, require, require_choice

Factory = Callable[..., Optimizer]
Rules = Mapping[str, Mapping[str, Any] | None]

NO_DECAY = {"kinds": ["bias", "norm"], "weight_decay": 0.0}
_SELECTORS = ("match", "kinds", "optimizer")


@dataclass(eq=False)
class Group:
    name: str  # the rules that apply, joined by +, or "default"
    optimizer: Optimizer
    index: int
    entries: list[ParameterInfo]  # held by this rank
    parameters: list[nn.Parameter]

    @property
    def settings(self) -> dict[str, Any]:
        """torch's parameter group. Its `lr` is without the phase schedule and the live scale."""
        return self.optimizer.param_groups[self.index]


@contextmanager
def _without_compiler() -> Iterator[None]:
    """The first optimizer would import torch's compiler, which takes as long as importing torch."""
    guarded = Optimizer.add_param_group
    Optimizer.add_param_group = inspect.unwrap(guarded)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.add_param_group = guarded  # type: ignore[method-assign]


def construct(factory: Factory, groups: list[dict[str, Any]], key: str = "optimizer") -> Optimizer:
    try:
        with _without_compiler():
            optimizer = factory(groups)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{key}: {error}") from error
    require(isinstance(optimizer, Optimizer), f"{key} must be a torch.optim.Optimizer.")
    return optimizer


def check_rules(factory: Factory, rules: Rules) -> None:
    """Try the settings on a stand-in parameter. torch checks those of an optimizer, but not of a group."""
    stand_in = nn.Parameter(nn.Parameter().new_zeros(1, 1))
    construct(factory, [{"params": [stand_in]}])
    for name, rule in rules.items():
        key = f"optimizer.groups.{name}"
        if rule is None:
            continue
        require(isinstance(rule, Mapping), f"{key} must be a mapping of settings, such as {{lr: 1e-4}}.")
        for kind in as_list(rule.get("kinds")):
            require_choice(f"{key}.kinds", kind, KINDS)
        own = rule.get("optimizer") or factory
        probe = construct(own, [{"params": [stand_in]}], key)
        settings = {setting: value for setting, value in rule.items() if setting not in _SELECTORS}
        for setting, value in settings.items():
            if setting not in probe.defaults:
                hint = nearest(setting, [*probe.defaults, *_SELECTORS])
                raise ConfigError(f"{key}.{setting} is not a setting of {type(probe).__name__}. {hint}")
            if isinstance(probe.defaults[setting], int | float):
                require(isinstance(value, int | float) and value >= 0, f"{key}.{setting} cannot be {value!r}.")


def build_groups(catalog: Catalog, optimizer: Factory | Optimizer, rules: Rules) -> list[Group]:
    """A parameter gets the settings of every rule that selects it. Where they clash, the later rule wins."""
    trainable = [entry for entry in catalog if entry.parameter.requires_grad]
    require(trainable, "The model has no trainable parameters.")
    if isinstance(optimizer, Optimizer):
        require(not rules, "Give groups with an optimizer class or partial, not with a finished optimizer.")
        return _adopt(catalog, optimizer)
    check_rules(optimizer, rules)
    active = {name: rule for name, rule in rules.items() if rule is not None}
    selected = {name: _select(catalog, name, rule) for name, rule in active.items()}
    members: dict[tuple[str, ...], list[ParameterInfo]] = {}
    for entry in catalog:
        entry.group = None
    for entry in trainable:
        names = tuple(name for name in active if entry in selected[name])
        entry.group = "+".join(names) or "default"
        members.setdefault(names, []).append(entry)

    planned: dict[Factory, list[tuple[str, list[ParameterInfo], dict[str, Any]]]] = {}
    for names in sorted(members, key=lambda names: [list(active).index(name) for name in names]):
        settings = {key: value for name in names for key, value in active[name].items()}
        factory = settings.get("optimizer") or optimizer
        settings = {key: value for key, value in settings.items() if key not in _SELECTORS}
        held = [entry for entry in members[names] if entry.held]
        planned.setdefault(factory, []).append(("+".join(names) or "default", held, settings))
    groups = []
    for factory, plans in planned.items():
        built = construct(factory, [{**own, "params": [e.parameter for e in held]} for _, held, own in plans])
        for index, (name, held, _) in enumerate(plans):
            groups.append(Group(name, built, index, held, [entry.parameter for entry in held]))
    return groups


def _select(catalog: Catalog, name: str, rule: Mapping[str, Any]) -> set[ParameterInfo]:
    """Those that `match` names or that are of one of the `kinds`. With neither, the name is the pattern."""
    kinds = as_list(rule.get("kinds"))
    patterns = rule.get("match", None if kinds else str(name))
    return {*catalog.select(patterns, f"optimizer.groups.{name}"), *(e for e in catalog if e.kind in kinds)}


def _adopt(catalog: Catalog, optimizer: Optimizer) -> list[Group]:
    known = {id(entry.parameter): entry for entry in catalog}
    groups = []
    for index, settings in enumerate(optimizer.param_groups):
        require(
            all(id(parameter) in known for parameter in settings["params"]),
            "The optimizer holds parameters that are not the placed model's, so it would update nothing. "
            "Give a partial instead, such as functools.partial(torch.optim.AdamW, lr=1e-3).",
        )
        name = settings.get("name", f"group{index}" if index else "default")
        entries = [known[id(parameter)] for parameter in settings["params"] if parameter.requires_grad]
        for entry in entries:
            entry.group = name
        groups.append(Group(name, optimizer, index, entries, [entry.parameter for entry in entries]))
    # A parameter that no optimizer updates would never have its gradient cleared.
    for entry in catalog:
        if entry.group is None:
            entry.parameter.requires_grad_(False)
    return groups
