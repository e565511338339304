"""Mapping stored tensors to a model's own names and shapes, without reading any until it is needed."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from framework.core.catalog import Patterns, as_list, matches
from framework.core.errors import ConfigError, nearest, require

Tensors = dict[str, Any]
Rule = Mapping[str, Any]
Change = tuple[list[str], Tensors]  # the names that go, and the tensors that take their place


@dataclass
class Derived:
    """Reads like a stored tensor, and is computed from others when it is read."""

    sources: list[Any]
    compute: Callable[[list[Tensor]], Tensor]

    def __post_init__(self) -> None:
        like = self.compute([torch.empty(each.shape, dtype=each.dtype, device="meta") for each in self.sources])
        self.shape, self.dtype = tuple(like.shape), like.dtype

    def __getitem__(self, region: tuple[slice, ...]) -> Tensor:
        return self.compute([source[()] for source in self.sources])[region]


@dataclass(frozen=True)
class _Match:
    name: str
    stars: tuple[str, ...]  # what each `*` stood for
    rest: str  # where the pattern named a module, the part of the name inside it

    def renamed(self, template: str) -> str:
        first, *others = template.split("*")
        require(len(others) <= len(self.stars), f"{template!r} has more stars than the pattern.")
        return (first + "".join(star + text for star, text in zip(self.stars, others)) + self.rest).lstrip(".")


def select(names: Collection[str], patterns: Patterns | None) -> set[str]:
    """The names that the patterns match; `!pattern` takes some out again. Each must match something."""
    listed = as_list(patterns)
    chosen = set(names) if listed and listed[0].startswith("!") else set()
    for pattern in listed:
        hits = {name for name in names if matches(name, pattern.removeprefix("!"))}
        _require_match(hits, pattern, names)
        chosen = chosen - hits if pattern.startswith("!") else chosen | hits
    return chosen


def _require_match(hits: Collection[Any], pattern: str, names: Collection[str]) -> None:
    if not hits:
        raise ConfigError(f"no tensor matches {pattern!r}. {nearest(pattern, names)}")


def _find(tensors: Tensors, patterns: Patterns) -> Iterator[_Match]:
    for pattern in as_list(patterns):
        rest = "()" if pattern.endswith("*") else r"(\..*|)"
        form = re.compile("(.*?)".join(map(re.escape, pattern.split("*"))) + rest)
        hits = [hit for name in tensors if (hit := form.fullmatch(name))]
        _require_match(hits, pattern, tensors)
        yield from (_Match(hit.string, hit.groups()[:-1], hit.groups()[-1]) for hit in hits)


def _prefix(tensors: Tensors, rule: Rule) -> Iterator[Change]:
    yield list(tensors), {f"{rule['prefix']}{name}": tensor for name, tensor in tensors.items()}


def _select(tensors: Tensors, rule: Rule) -> Iterator[Change]:
    yield list(tensors.keys() - select(tensors, rule["select"])), {}


def _rename(tensors: Tensors, rule: Rule) -> Iterator[Change]:
    for match in _find(tensors, rule["rename"]):
        yield [match.name], {match.renamed(str(rule["to"])): tensors[match.name]}


def _transpose(tensors: Tensors, rule: Rule) -> Iterator[Change]:
    for name in dict.fromkeys(match.name for match in _find(tensors, rule["transpose"])):
        require(len(tensors[name].shape) > 1, f"{name} has fewer than two dimensions. Name the weights alone.")
        yield [name], {name: Derived([tensors[name]], lambda parts: parts[0].mT)}


def _split(tensors: Tensors, rule: Rule) -> Iterator[Change]:
    templates, dim = as_list(rule["to"]), rule.get("dim", 0)
    for match in _find(tensors, rule["split"]):
        whole = tensors[match.name]
        sizes = rule.get("sizes") or [whole.shape[dim] // len(templates)] * len(templates)
        require(
            len(sizes) == len(templates) and sum(sizes) == whole.shape[dim],
            f"{match.name} is {whole.shape[dim]} long in dimension {dim}. Give {len(templates)} sizes with that sum.",
        )
        for place, template in enumerate(templates):
            yield [match.name], {match.renamed(template): Derived([whole], partial(_part, sizes, dim, place))}


def _part(sizes: list[int], dim: int, place: int, sources: list[Tensor]) -> Tensor:
    return sources[0].split(sizes, dim)[place]


def _join(action: str, join: Callable[..., Tensor], tensors: Tensors, rule: Rule) -> Iterator[Change]:
    """Parts come in the order of the patterns, and within a pattern by number: 2 before 10."""
    patterns = as_list(rule[action])
    groups: dict[str, dict[str, list[str]]] = {}
    for pattern in patterns:
        for match in sorted(_find(tensors, pattern), key=lambda match: [(len(star), star) for star in match.stars]):
            groups.setdefault(match.renamed(str(rule["to"])), {}).setdefault(pattern, []).append(match.name)
    for target, parts in groups.items():
        for pattern in patterns:
            require(pattern in parts, f"{target} has no part that matches {pattern!r}.")
        names = [name for pattern in patterns for name in parts[pattern]]
        yield names, {target: Derived([tensors[name] for name in names], partial(join, dim=rule.get("dim", 0)))}


_ACTIONS: dict[str, tuple[Callable[[Tensors, Rule], Iterator[Change]], tuple[str, ...]]] = {
    "rename": (_rename, ("to",)),
    "prefix": (_prefix, ()),
    "select": (_select, ()),
    "transpose": (_transpose, ()),
    "stack": (partial(_join, "stack", torch.stack), ("to", "dim")),
    "concat": (partial(_join, "concat", torch.cat), ("to", "dim")),
    "split": (_split, ("to", "dim", "sizes")),
}


def _action(key: str, rule: Any) -> Callable[[Tensors, Rule], Iterator[Change]]:
    """The function that carries out a rule, once the rule has been checked."""
    named = [action for action in _ACTIONS if isinstance(rule, Mapping) and action in rule]
    require(len(named) == 1, f"{key} must be a mapping with exactly one of: {', '.join(_ACTIONS)}.")
    (action,), (function, options) = named, _ACTIONS[named[0]]
    for option in rule.keys() - {action, *options}:
        raise ConfigError(f"{key}.{option} is not a setting of {action}. {nearest(option, options)}")
    for option in (action, "to") if "to" in options else (action,):
        several = action == "split" if option == "to" else action != "prefix"
        value = rule.get(option)
        require(
            isinstance(value, str | int) or (several and isinstance(value, list | tuple) and value),
            f"{key}.{option} must be a name{' or a list of names' * several}, not {value!r}.",
        )
    return function


def check_rules(rules: Mapping[str, Rule | None]) -> None:
    require(isinstance(rules, Mapping), "load.keys must be a mapping of named rules, such as {old: {prefix: model.}}.")
    for name, rule in rules.items():
        if rule is not None:
            _action(f"load.keys.{name}", rule)


def map_keys(tensors: Tensors, rules: Mapping[str, Rule | None]) -> Tensors:
    """Apply the rules in order. In a pattern, `*` matches anything, and fills the next `*` of `to`."""
    for name, rule in rules.items():
        if rule is not None:
            action = _action(f"load.keys.{name}", rule)
            try:
                tensors = _changed(tensors, list(action(tensors, rule)))
            except (ConfigError, RuntimeError, IndexError, TypeError) as error:  # torch's, for shapes and dims
                raise ConfigError(f"load.keys.{name}: {error}") from error
    return tensors


def _changed(tensors: Tensors, changes: list[Change]) -> Tensors:
    """All at once, so that names can change places."""
    gone = {name for names, _ in changes for name in names}
    result = {name: tensor for name, tensor in tensors.items() if name not in gone}
    for _, made in changes:
        for name, tensor in made.items():
            require(name not in result, f"two tensors would be named {name}.")
            result[name] = tensor
    return result
