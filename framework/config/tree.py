"""A config as plain nested dicts, in which each key remembers where it came from."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.core.errors import require

Key = tuple[Any, ...]
COMMAND_LINE = "command line"


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def leaves(node: Any, key: Key = (), *, lists: bool = False) -> Iterator[tuple[Key, Any]]:
    """Each value that is not a mapping, or with `lists` not a list either."""
    if isinstance(node, Mapping) or (lists and isinstance(node, list)):
        for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from leaves(child, (*key, name), lists=lists)
    else:
        yield key, node


def flat(node: Any) -> dict[str, Any]:
    return {dotted(key): value for key, value in leaves(node)}


def find(node: Any, key: Key) -> Any:
    for name in key:
        node = node[name]
    return node


@dataclass
class Tree:
    root: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # by dotted key

    def copy(self) -> "Tree":
        return Tree(copy.deepcopy(self.root), dict(self.origins))

    def merge(self, layer: Mapping[str, Any], origin: str, decided: frozenset[Key] = frozenset()) -> None:
        """Merge as Hydra does, but for targets and phases. The layer cannot change those of `decided` nodes."""
        self._merge(self.root, layer, (), origin, decided)

    def _merge(
        self, node: dict[Any, Any], new: Mapping[Any, Any], key: Key, origin: str, decided: frozenset[Key]
    ) -> None:
        target = node.get("_target_")
        if target is not None and new.get("_target_", target) != target:
            if key in decided:
                return
            # Parameter groups belong to the framework and not to the target, unless they bring an optimizer.
            rules = node.get("groups") if key[-1] == "optimizer" else None
            kept = {name: rule for name, rule in (rules or {}).items() if "optimizer" not in (rule or {})}
            node.clear()
            node.update({"groups": kept} if kept else {})
        if key[-1:] == ("scheduler",):
            new = {name: value for name, value in new.items() if key not in decided or name not in ("phases", "start")}
            phases, inherited = new.get("phases"), node.get("phases")
            if isinstance(phases, Mapping) and isinstance(inherited, dict) and not set(phases) <= set(inherited):
                node["phases"] = {}
        for name, value in new.items():
            self._set(node, name, value, (*key, name), origin, decided)

    def _set(self, node: Any, name: Any, value: Any, key: Key, origin: str, decided: frozenset[Key]) -> None:
        if key == ("objective",) and isinstance(value, str):
            value = {"metric": value, "direction": None}
        if (
            key == ("objective", "metric")
            and node.get("metric") != value
            and self.origins.get("objective.direction") != origin
        ):
            node["direction"] = None  # the old metric's direction says nothing about this one
        if key[-3:-2] == ("phases",) and name in ("duration", "until") and value is not None:
            other = "until" if name == "duration" else "duration"
            if self.origins.get(dotted((*key[:-1], other))) != origin:
                node.pop(other, None)
        if not isinstance(value, Mapping):
            if value == "???" and isinstance(node, dict) and name in node:
                return
            node[name], self.origins[dotted(key)] = copy.deepcopy(value), origin
            return
        if not isinstance(node[name] if isinstance(node, list) else node.get(name), dict):
            node[name], self.origins[dotted(key)] = {}, origin
        self._merge(node[name], value, key, origin, decided)

    def override(self, path: str, value: Any) -> None:
        parent, name, key = self._walk(path)
        if name == "_target_" or key[-2:] == ("scheduler", "phases"):
            self._merge(parent, {name: value}, key[:-1], COMMAND_LINE, frozenset())
        else:
            self._set(parent, name, value, key, COMMAND_LINE, frozenset())

    def delete(self, path: str) -> None:
        parent, name, _ = self._walk(path)
        require(isinstance(parent, list) or name in parent, f"~{path} cannot be deleted, because it is not set.")
        del parent[name]

    def _walk(self, path: str) -> tuple[Any, Any, Key]:
        """The container of a dotted path, made if need be, and the last name."""
        node: Any = self.root
        key: Key = ()
        names = path.replace("[", ".").replace("]", "").split(".")
        for depth, text in enumerate(names, 1):
            name: Any = text
            if isinstance(node, list):
                require(text.isdigit() and int(text) < len(node), f"{path}: {dotted(key)} is a list of {len(node)}.")
                name = int(text)
            elif text.isdigit() and int(text) in node:
                name = int(text)
            key = (*key, name)
            if depth == len(names):
                break
            child = node[name] if isinstance(node, list) else node.get(name)
            if not isinstance(child, dict | list):
                require(
                    child in (None, "???"), f"{path} cannot be set, because {dotted(key)} is {child!r}, not a mapping."
                )
                node[name], self.origins[dotted(key)] = {}, COMMAND_LINE
            node = node[name]
        return node, name, key
