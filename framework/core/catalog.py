"""A model's parameters under the model's own names, and the patterns that select among such names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from framework.compat.pytorch import COMPILED_PREFIX
from framework.core.errors import ConfigError, suggest

KINDS = ("bias", "norm", "embedding", "head", "matrix", "vector")

Patterns = str | Sequence[str]
T = TypeVar("T")


@dataclass(eq=False)
class ParameterInfo:
    """What is known about one parameter of the model. A tied parameter has one entry for all its names.

    Attributes:
        name: Its name in the plain model, whatever compiles or shards it.
        aliases: The further names of a tied parameter.
        parameter: The parameter itself. In a sharded model it is a DTensor.
        kind: `bias`, `norm`, `embedding`, `head` (the last linear layer's weight), or else `matrix` or `vector`.
        layer: The name of the module that holds it.
        layer_type: The name of that module's class.
        depth: The layer's place among those that have parameters, in the order in which the model defines them.
        shape: The shape of the whole parameter, even if it is sharded.
        group: The name of its parameter group, or None while it is frozen.
    """

    name: str
    aliases: list[str]
    parameter: nn.Parameter
    kind: str
    layer: str
    layer_type: str
    depth: int
    shape: tuple[int, ...]
    group: str | None = None

    @property
    def held(self) -> bool:
        """Whether this rank has the parameter's values. It does not if another pipeline stage holds them."""
        return not self.parameter.is_meta


class Catalog:
    """A `ParameterInfo` for each of a model's parameters, in the model's order. Callbacks get it as `event.catalog`.

    Args:
        model: The model to describe. It must have no lazy parameters left.

    Example:
        matrices = [entry.name for entry in event.catalog if entry.kind == "matrix"]
        head = event.catalog["head.weight"].parameter
        weights = event.catalog.select(["blocks.*", "!*.bias"])
    """

    def __init__(self, model: nn.Module):
        self.entries = _describe_parameters(model)
        self._by_name = {name: entry for entry in self.entries for name in (entry.name, *entry.aliases)}

    def __iter__(self) -> Iterator[ParameterInfo]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, name: str) -> ParameterInfo:
        """Return the entry with this name or alias."""
        return self._by_name[name]

    def select(self, patterns: Patterns | None, key: str = "pattern") -> list[ParameterInfo]:
        """Return the entries that the patterns match, in the model's order.

        Args:
            patterns: Shell-style patterns, each of which names parameters, or modules and so everything in them.
                `!pattern` takes some out again, of everything if it comes first. Each must match something.
            key: The setting that the patterns came from, for the error message.
        """
        chosen = select_by_name(self._by_name, patterns, f"{key}: no parameter")
        return [entry for entry in self.entries if entry in chosen]


def _describe_parameters(model: nn.Module) -> list[ParameterInfo]:
    modules = list(model.named_modules(remove_duplicate=False))
    head = next((module for _, module in reversed(modules) if isinstance(module, nn.Linear)), None)
    layers = [(path, module) for path, module in modules if list(module.parameters(recurse=False))]
    entries: dict[int, ParameterInfo] = {}
    for depth, (path, module) in enumerate(layers):
        for full_name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            name = uncompiled_name(full_name)
            if id(parameter) in entries:
                entries[id(parameter)].aliases.append(name)
                continue
            if nn.parameter.is_lazy(parameter):
                raise ConfigError(f"{name} is lazy. Run one batch through the model where you build it.")
            layer, _, attribute = name.rpartition(".")
            entries[id(parameter)] = ParameterInfo(
                name=name,
                aliases=[],
                parameter=parameter,
                kind=_kind(attribute, parameter, module, is_head=module is head),
                layer=layer,
                layer_type=type(module).__name__,
                depth=depth,
                shape=tuple(parameter.shape),
            )
    return list(entries.values())


def _kind(attribute: str, parameter: nn.Parameter, module: nn.Module, is_head: bool) -> str:
    # Libraries define norms of their own, such as LlamaRMSNorm, that share no base class.
    if "Norm" in type(module).__name__ and parameter.ndim <= 1:
        return "norm"
    if "bias" in attribute and parameter.ndim <= 1:
        return "bias"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in attribute or "token" in attribute:
        return "embedding"
    if parameter.ndim <= 1:
        return "vector"
    return "head" if is_head else "matrix"


def uncompiled_name(name: str) -> str:
    """Return the name without the level that `torch.compile(module)` adds to it."""
    return name.replace(COMPILED_PREFIX, "")


def as_list(patterns: Patterns | None) -> list[str]:
    """Return none, one or several patterns as a list of text. YAML reads a layer's name such as `0` as a number."""
    if patterns is None:
        return []
    if isinstance(patterns, str | int):
        return [str(patterns)]
    return [str(pattern) for pattern in patterns]


def select_by_name(named: Mapping[str, T], patterns: Patterns | None, complaint: str) -> set[T]:
    """Return the values whose names the patterns match, by the rules of `Catalog.select`.

    `complaint`, such as "no tensor", begins the message about a pattern that matches nothing.
    """
    listed = as_list(patterns)
    chosen = set(named.values()) if listed and listed[0].startswith("!") else set()
    for pattern in listed:
        bare = pattern.removeprefix("!")
        hits = {value for name, value in named.items() if fnmatchcase(name, bare) or fnmatchcase(name, f"{bare}.*")}
        if not hits:
            raise ConfigError(f"{complaint} matches {pattern!r}. {suggest(pattern, named)}")
        chosen = chosen - hits if pattern.startswith("!") else chosen | hits
    return chosen


def find_modules(model: nn.Module, patterns: Patterns, key: str) -> dict[str, nn.Module]:
    """Return the submodules that the setting `key` names, in the model's order. Here `*` stands for one level."""
    modules = {name: module for name, module in model.named_modules() if name}
    found: set[str] = set()
    for pattern in as_list(patterns):
        hits = {name for name in modules if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)}
        if not hits:
            raise ConfigError(f"{key}: no module matches {pattern!r}. {suggest(pattern, modules)}")
        found |= hits
    return {name: module for name, module in modules.items() if name in found}
