"""The rules of `load.keys`, which map stored tensors to a model's names and shapes without reading any of them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from framework.core.catalog import Patterns, as_list, select_by_name
from framework.core.errors import ConfigError, require, suggest
from framework.core.tensors import Region, TensorLike

Tensors = Mapping[str, TensorLike]
Rule = Mapping[str, Any]  # one action with its options, such as {"rename": "h.*", "to": "blocks.*"}
_Change = tuple[Collection[str], Tensors]  # the names to remove, and the tensors to add
_Action = Callable[[Tensors, Rule], Iterator[_Change]]


def check_rules(rules: Mapping[str, Rule | None]) -> None:
    """Refuse malformed rules, before there are any tensors to apply them to."""
    require(isinstance(rules, Mapping), "load.keys must be a mapping of named rules, such as {old: {prefix: model.}}.")
    for name, rule in rules.items():
        if rule is not None:
            _checked_action(f"load.keys.{name}", rule)


def map_keys(tensors: Tensors, rules: Mapping[str, Rule | None]) -> dict[str, TensorLike]:
    """Apply the rules in order. In a pattern, `*` matches any text, and fills the next `*` of `to`."""
    for name, rule in rules.items():
        if rule is not None:
            action = _checked_action(f"load.keys.{name}", rule)
            try:
                tensors = _apply_changes(tensors, list(action(tensors, rule)))
            except (ConfigError, RuntimeError, IndexError, TypeError) as error:  # torch's are about shapes and dims
                raise ConfigError(f"load.keys.{name}: {error}") from error
    return dict(tensors)


def _apply_changes(tensors: Tensors, changes: list[_Change]) -> Tensors:
    """Make all removals before any addition, so that a rule can swap names."""
    removed = {name for names, _ in changes for name in names}
    result = {name: tensor for name, tensor in tensors.items() if name not in removed}
    for _, added in changes:
        for name, tensor in added.items():
            require(name not in result, f"two tensors would be named {name}.")
            result[name] = tensor
    return result


def select(names: Collection[str], patterns: Patterns | None) -> set[str]:
    """Return the names of tensors that the patterns match, by the rules of `Catalog.select`."""
    return select_by_name({name: name for name in names}, patterns, "no tensor")


class _Computed:
    """A `TensorLike` whose values are computed from other tensors each time that it is read."""

    def __init__(self, sources: list[TensorLike], compute: Callable[[list[Tensor]], Tensor]):
        self._sources = sources
        self._compute = compute
        result = compute([torch.empty(source.shape, dtype=source.dtype, device="meta") for source in sources])
        self.shape = tuple(result.shape)
        self.dtype = result.dtype

    def __getitem__(self, region: Region) -> Tensor:
        return self._compute([source[()] for source in self._sources])[region]


@dataclass(frozen=True)
class _Match:
    """A tensor's name that a pattern matched."""

    name: str
    stars: tuple[str, ...]  # what each `*` stood for
    rest: str  # the part of the name inside the module, if the pattern named a module

    def renamed(self, template: str) -> str:
        first, *others = template.split("*")
        require(len(others) <= len(self.stars), f"{template!r} has more stars than the pattern.")
        filled = first + "".join(star + text for star, text in zip(self.stars, others))
        return (filled + self.rest).lstrip(".")


def _find(tensors: Tensors, patterns: Patterns) -> Iterator[_Match]:
    for pattern in as_list(patterns):
        rest = "()" if pattern.endswith("*") else r"(\..*|)"
        regex = re.compile("(.*?)".join(map(re.escape, pattern.split("*"))) + rest)
        hits = [hit for name in tensors if (hit := regex.fullmatch(name))]
        if not hits:
            raise ConfigError(f"no tensor matches {pattern!r}. {suggest(pattern, tensors)}")
        for hit in hits:
            *stars, inside = hit.groups()
            yield _Match(hit.string, tuple(stars), inside)


def _rename(tensors: Tensors, rule: Rule) -> Iterator[_Change]:
    for match in _find(tensors, rule["rename"]):
        yield [match.name], {match.renamed(str(rule["to"])): tensors[match.name]}


def _prefix(tensors: Tensors, rule: Rule) -> Iterator[_Change]:
    yield tensors.keys(), {f"{rule['prefix']}{name}": tensor for name, tensor in tensors.items()}


def _select(tensors: Tensors, rule: Rule) -> Iterator[_Change]:
    yield tensors.keys() - select(tensors, rule["select"]), {}


def _transpose(tensors: Tensors, rule: Rule) -> Iterator[_Change]:
    for name in dict.fromkeys(match.name for match in _find(tensors, rule["transpose"])):
        require(len(tensors[name].shape) > 1, f"{name} has fewer than two dimensions. Name the weights alone.")
        yield [name], {name: _Computed([tensors[name]], lambda sources: sources[0].mT)}


def _join(action: str, join: Callable[..., Tensor], tensors: Tensors, rule: Rule) -> Iterator[_Change]:
    """Stack or concatenate the tensors that get the same name, in the order of the patterns and then by number."""
    patterns = as_list(rule[action])
    parts_of: dict[str, dict[str, list[str]]] = {}  # by the new name, and then by pattern
    for pattern in patterns:
        # Shorter text sorts first, so that 2 comes before 10.
        for match in sorted(_find(tensors, pattern), key=lambda match: [(len(star), star) for star in match.stars]):
            parts_of.setdefault(match.renamed(str(rule["to"])), {}).setdefault(pattern, []).append(match.name)
    for new_name, parts in parts_of.items():
        for pattern in patterns:
            require(pattern in parts, f"{new_name} has no part that matches {pattern!r}.")
        names = [name for pattern in patterns for name in parts[pattern]]
        joined = _Computed([tensors[name] for name in names], partial(join, dim=rule.get("dim", 0)))
        yield names, {new_name: joined}


def _split(tensors: Tensors, rule: Rule) -> Iterator[_Change]:
    templates = as_list(rule["to"])
    dim = rule.get("dim", 0)
    for match in _find(tensors, rule["split"]):
        length = tensors[match.name].shape[dim]
        sizes = rule.get("sizes") or [length // len(templates)] * len(templates)
        require(
            len(sizes) == len(templates) and sum(sizes) == length,
            f"{match.name} is {length} long in dimension {dim}. Give {len(templates)} sizes with that sum.",
        )
        for index, template in enumerate(templates):
            part = _Computed([tensors[match.name]], partial(_take_part, sizes, dim, index))
            yield [match.name], {match.renamed(template): part}


def _take_part(sizes: list[int], dim: int, index: int, sources: list[Tensor]) -> Tensor:
    return sources[0].split(sizes, dim)[index]


# For each action, its function, and the keys that its rule may have besides the action's own.
_ACTIONS: dict[str, tuple[_Action, list[str]]] = {
    "rename": (_rename, ["to"]),
    "prefix": (_prefix, []),
    "select": (_select, []),
    "transpose": (_transpose, []),
    "stack": (partial(_join, "stack", torch.stack), ["to", "dim"]),
    "concat": (partial(_join, "concat", torch.cat), ["to", "dim"]),
    "split": (_split, ["to", "dim", "sizes"]),
}


def _checked_action(key: str, rule: Rule) -> _Action:
    """Check the rule that the setting `key` holds, and return its action."""
    names = [name for name in _ACTIONS if isinstance(rule, Mapping) and name in rule]
    require(len(names) == 1, f"{key} must be a mapping with exactly one of: {', '.join(_ACTIONS)}.")
    (name,) = names
    action, options = _ACTIONS[name]
    for option in rule:
        if option not in (name, *options):
            raise ConfigError(f"{key}.{option} is not a setting of {name}. {suggest(option, options)}")
    _require_names(f"{key}.{name}", rule[name], several=name != "prefix")
    if "to" in options:
        _require_names(f"{key}.to", rule.get("to"), several=name == "split")
    return action


def _require_names(key: str, value: object, several: bool) -> None:
    fits = isinstance(value, str | int) or (several and isinstance(value, list | tuple) and value)
    require(fits, f"{key} must be {'a name or a list of names' if several else 'a name'}, not {value!r}.")
