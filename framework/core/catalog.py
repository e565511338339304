"""A model's parameters, by the model's own names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from framework.core.errors import ConfigError, nearest, require

KINDS = ("bias", "norm", "embedding", "head", "matrix", "vector")

Patterns = str | Sequence[str]


def own_name(name: str) -> str:
    """The name without the level that `torch.compile(module)` adds."""
    return name.replace("_orig_mod.", "")


def as_list(patterns: Patterns | None) -> list[str]:
    if patterns is None:
        return []
    return [str(each) for each in ([patterns] if isinstance(patterns, str | int) else patterns)]


def matches(name: str, pattern: str) -> bool:
    """A shell-style pattern matches a parameter, or a module and so everything inside it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def find_modules(model: nn.Module, patterns: Patterns, key: str) -> dict[str, nn.Module]:
    """The modules that patterns name, in the model's order. Here `*` stands for one level of a name."""
    modules = dict(model.named_modules())
    found: set[str] = set()
    for pattern in as_list(patterns):
        hits = {name for name in modules if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)}
        require(hits - {""}, f"{key}: no module matches {pattern!r}. {nearest(pattern, filter(None, modules))}")
        found |= hits
    return {name: module for name, module in modules.items() if name and name in found}


@dataclass(eq=False)
class ParameterInfo:
    name: str
    aliases: list[str]  # further names of a tied parameter
    parameter: nn.Parameter
    kind: str
    layer: str
    layer_type: str
    depth: int  # the layer's place among those that have parameters, from the input on
    shape: tuple[int, ...]
    group: str | None = None  # None while frozen

    @property
    def held(self) -> bool:
        """False where another pipeline stage holds the parameter."""
        return not self.parameter.is_meta


class Catalog:
    def __init__(self, model: nn.Module):
        modules = list(model.named_modules(remove_duplicate=False))
        head = next((module for _, module in reversed(modules) if isinstance(module, nn.Linear)), None)
        found: dict[int, ParameterInfo] = {}
        layers = [(path, module) for path, module in modules if list(module.parameters(recurse=False))]
        for depth, (path, module) in enumerate(layers):
            for full, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
                name = own_name(full)
                if id(parameter) in found:
                    found[id(parameter)].aliases.append(name)
                    continue
                if nn.parameter.is_lazy(parameter):
                    raise ConfigError(f"{name} is lazy. Run one batch through the model where you build it.")
                kind = _kind(name, parameter, module, module is head)
                found[id(parameter)] = ParameterInfo(
                    name,
                    [],
                    parameter,
                    kind,
                    name.rpartition(".")[0],
                    type(module).__name__,
                    depth,
                    tuple(parameter.shape),
                )
        self.entries = list(found.values())
        self._named = {name: entry for entry in self.entries for name in (entry.name, *entry.aliases)}

    def __iter__(self) -> Iterator[ParameterInfo]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, name: str) -> ParameterInfo:
        return self._named[name]

    def select(self, patterns: Patterns | None, key: str = "pattern") -> list[ParameterInfo]:
        """The entries that the patterns match; `!pattern` takes some out again. Each must match something."""
        listed = as_list(patterns)
        chosen = set(self.entries) if listed and listed[0].startswith("!") else set()
        for pattern in listed:
            hits = {entry for name, entry in self._named.items() if matches(name, pattern.removeprefix("!"))}
            require(hits, f"{key}: no parameter matches {pattern!r}. {nearest(pattern, self._named)}")
            chosen = chosen - hits if pattern.startswith("!") else chosen | hits
        return [entry for entry in self.entries if entry in chosen]


def count(entries: Iterable[ParameterInfo]) -> int:
    return sum(entry.parameter.numel() for entry in entries)


def _kind(name: str, parameter: nn.Parameter, module: nn.Module, is_head: bool) -> str:
    leaf = name.rpartition(".")[2]
    # Libraries define norms of their own, such as LlamaRMSNorm, that share no base class.
    if "Norm" in type(module).__name__ and parameter.ndim <= 1:
        return "norm"
    if "bias" in leaf and parameter.ndim <= 1:
        return "bias"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in leaf or "token" in leaf:
        return "embedding"
    if parameter.ndim <= 1:
        return "vector"
    return "head" if is_head else "matrix"
