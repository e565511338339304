"""Mapping stored tensors to a model's own names and shapes, without reading any until it is needed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core.catalog import as_list, matches
from framework.core.errors import ConfigError, nearest, require

Tensors = dict[str, Any]
_OPTIONS = {
    "rename": {"to"},
    "prefix": set(),
    "select": set(),
    "transpose": set(),
    "stack": {"to", "dim"},
    "concat": {"to", "dim"},
    "split": {"to", "dim", "sizes"},
}


@dataclass
class Derived:
    sources: list[Any]
    compute: Callable[[list[Tensor]], Tensor]

    def __post_init__(self) -> None:
        like = self.compute([torch.empty(each.shape, dtype=each.dtype, device="meta") for each in self.sources])
        self.shape, self.dtype = tuple(like.shape), like.dtype

    def __getitem__(self, region: tuple[slice, ...]) -> Tensor:
        return self.compute([source[()] for source in self.sources])[region]


def check_rules(rules: Mapping[str, Mapping[str, Any] | None]) -> None:
    for name, rule in rules.items():
        if rule is None:
            continue
        key = f"load.keys.{name}"
        actions = [action for action in _OPTIONS if isinstance(rule, Mapping) and action in rule]
        require(len(actions) == 1, f"{key} needs exactly one of: {', '.join(_OPTIONS)}.")
        for option in rule.keys() - {*actions, *_OPTIONS[actions[0]]}:
            raise ConfigError(
                f"{key}.{option} is not a setting of {actions[0]}. {nearest(option, _OPTIONS[actions[0]])}"
            )
        require("to" in rule or "to" not in _OPTIONS[actions[0]], f"{key} needs a `to`.")


def map_keys(tensors: Tensors, rules: Mapping[str, Mapping[str, Any] | None]) -> Tensors:
    """Apply the rules in order. In a pattern, `*` matches anything, and fills the next `*` of `to`."""
    check_rules(rules)
    for name, rule in rules.items():
        if rule is not None:
            try:
                tensors = _apply(tensors, rule)
            except (ConfigError, RuntimeError, IndexError) as error:
                raise ConfigError(f"load.keys.{name}: {error}") from error
    return tensors


def _apply(tensors: Tensors, rule: Mapping[str, Any]) -> Tensors:
    dim = rule.get("dim", 0)
    if "prefix" in rule:
        return {f"{rule['prefix']}{name}": tensor for name, tensor in tensors.items()}
    if "select" in rule:
        return _select(tensors, as_list(rule["select"]))
    made: list[tuple[str, Any]] = []
    used: set[str] = set()
    action = next(action for action in _OPTIONS if action in rule)
    patterns = as_list(rule[action])
    if action in ("stack", "concat"):
        join = torch.stack if action == "stack" else torch.cat
        for target, names in _gather(tensors, patterns, rule["to"]).items():
            made.append((target, Derived([tensors[name] for name in names], lambda parts: join(parts, dim))))
            used.update(names)
    for pattern in patterns if not made else ():
        for name, (stars, rest) in _find(tensors, pattern).items():
            used.add(name)
            if action == "rename":
                made.append((_expand(rule["to"], stars, rest), tensors[name]))
            elif action == "transpose":
                made.append((name, Derived([tensors[name]], lambda parts: parts[0].mT)))
            else:
                targets = as_list(rule["to"])
                sizes = rule.get("sizes") or [tensors[name].shape[dim] // len(targets)] * len(targets)
                require(len(sizes) == len(targets), "There must be as many sizes as names in `to`.")
                for place, target in enumerate(targets):
                    part = Derived([tensors[name]], lambda parts, n=place, s=sizes: parts[0].split(s, dim)[n])  # type: ignore[misc]
                    made.append((_expand(target, stars, rest), part))
    result = {name: tensor for name, tensor in tensors.items() if name not in used}
    for name, tensor in made:
        require(name not in result, f"Two tensors would be named {name}.")
        result[name] = tensor
    return result


def _select(tensors: Tensors, patterns: list[str]) -> Tensors:
    chosen = set(tensors) if patterns[0].startswith("!") else set()
    for pattern in patterns:
        hits = {name for name in tensors if matches(name, pattern.removeprefix("!"))}
        require(hits, f"No stored tensor matches {pattern!r}. {nearest(pattern, tensors)}")
        chosen = chosen - hits if pattern.startswith("!") else chosen | hits
    return {name: tensor for name, tensor in tensors.items() if name in chosen}


def _find(tensors: Tensors, pattern: str) -> dict[str, tuple[tuple[str, ...], str]]:
    """For each name that matches, or lies in a module that does: what the stars stood for, and the rest."""
    form = re.compile(
        "(.*?)".join(map(re.escape, pattern.split("*")))
        + r"(\..*)?" * (not pattern.endswith("*"))
        + "()" * pattern.endswith("*")
    )
    found = {name: (hit.groups()[:-1], hit.groups()[-1] or "") for name in tensors if (hit := form.fullmatch(name))}
    require(found, f"No stored tensor matches {pattern!r}. {nearest(pattern, tensors)}")
    return found


def _expand(template: str, stars: Sequence[str], rest: str) -> str:
    first, *others = str(template).split("*")
    require(len(others) <= len(stars), f"{template!r} has more stars than the pattern.")
    return (first + "".join(star + text for star, text in zip(stars, others)) + rest).lstrip(".")


def _gather(tensors: Tensors, patterns: list[str], template: str) -> dict[str, list[str]]:
    """The names that go into each target: in the patterns' order, and by number within a pattern."""
    groups: dict[str, list[str]] = {}
    targets = []
    for pattern in patterns:
        found = _find(tensors, pattern)
        targets.append({_expand(template, *found[name]) for name in found})
        for name in sorted(found, key=lambda name: [(len(star), star) for star in found[name][0]]):
            groups.setdefault(_expand(template, *found[name]), []).append(name)
    incomplete = set.union(*targets) - set.intersection(*targets)
    require(not incomplete, f"Some parts of {min(incomplete, default='')} are missing.")
    return groups
