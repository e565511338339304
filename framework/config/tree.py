"""A config as plain nested dicts, in which each key remembers where it came from."""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.core.errors import require

Key = tuple[Any, ...]  # the names, or list indices, that lead from the root to a node
MISSING = "???"  # Hydra's mark for a value that must still be set
# The origins that are not a file or an option.
BASE_CONFIG = "the base config"
STORED_CONFIG = "the stored config"
COMMAND_LINE = "command line"


def dotted(key: Key) -> str:
    """The key as the command line writes it, such as `optimizer.lr`."""
    return ".".join(map(str, key))


def leaves(node: Any, key: Key = (), *, lists: bool = False) -> Iterator[tuple[Key, Any]]:
    """Yield the key and value of each node that is not a mapping. With `lists`, also look inside lists."""
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from leaves(child, (*key, name), lists=lists)
    elif lists and isinstance(node, list):
        for index, child in enumerate(node):
            yield from leaves(child, (*key, index), lists=lists)
    else:
        yield key, node


def flat(node: Any) -> dict[str, Any]:
    """The leaves by dotted key."""
    return {dotted(key): value for key, value in leaves(node)}


def get(node: Any, key: Key) -> Any:
    """The node at a key, or None if the mappings do not lead there."""
    for name in key:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node


@dataclass
class ConfigTree:
    """A config that is being merged.

    It merges as Hydra does, with these differences, each of which drops what no longer makes sense:

    - A node that gets another `_target_` loses the arguments of the old one.
    - A scheduler that gets phases with new names loses the old phases.
    - A phase that gets a `duration` loses its `until`, and the other way round.
    - An objective that gets another metric loses its direction.
    """

    root: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # by dotted key, the file or option that set it

    def merge(self, content: Mapping[str, Any], origin: str, protected: Collection[Key] = ()) -> None:
        """Merge `content` over the config. It cannot change the `_target_` or the phases of a `protected` node."""
        self._merge(self.root, content, (), origin, protected)

    def override(self, path: str, value: Any) -> None:
        """Apply `path=value` from the command line."""
        parent, key = self._make_parent(path)
        if key[-1] == "_target_" or key[-2:] == ("scheduler", "phases"):  # These have rules for the node around them.
            self._merge(parent, {key[-1]: value}, key[:-1], COMMAND_LINE, ())
        else:
            self._set(parent, key, value, COMMAND_LINE, ())

    def delete(self, path: str) -> None:
        """Apply `~path` from the command line."""
        parent, key = self._make_parent(path)
        require(isinstance(parent, list) or key[-1] in parent, f"~{path} cannot be deleted, because it is not set.")
        del parent[key[-1]]

    def _merge(self, node: Any, new: Mapping[Any, Any], key: Key, origin: str, protected: Collection[Key]) -> None:
        """Merge the mapping `new` into `node`, which is the mapping at `key`."""
        target = node.get("_target_")
        if target is not None and new.get("_target_", target) != target:
            if key in protected:
                return
            _drop_arguments(node, key)
        if key[-1:] == ("scheduler",):
            if key in protected:
                new = {name: value for name, value in new.items() if name not in ("phases", "start")}
            if _has_new_names(new.get("phases"), node.get("phases")):
                node["phases"] = {}
        for name, value in new.items():
            self._set(node, (*key, name), value, origin, protected)

    def _set(self, parent: Any, key: Key, value: Any, origin: str, protected: Collection[Key]) -> None:
        """Give the node at `key`, which is in the mapping or list `parent`, a value. A mapping is merged into it."""
        name = key[-1]
        if key == ("objective",) and isinstance(value, str):  # the short form, objective=val/accuracy
            value = {"metric": value, "direction": None}
        self._drop_outdated_sibling(parent, key, value, origin)
        if isinstance(value, Mapping):
            if not isinstance(_child(parent, name), dict):
                parent[name] = {}
                self.origins[dotted(key)] = origin
            self._merge(parent[name], value, key, origin, protected)
        elif value != MISSING or isinstance(parent, list) or name not in parent:
            parent[name] = copy.deepcopy(value)
            self.origins[dotted(key)] = origin

    def _drop_outdated_sibling(self, parent: Any, key: Key, value: Any, origin: str) -> None:
        """Drop what an earlier layer set beside `key`, if it went with the old value."""
        if key == ("objective", "metric") and parent.get("metric") != value:
            if self.origins.get("objective.direction") != origin:
                parent["direction"] = None
        elif key[-3:-2] == ("phases",) and key[-1] in ("duration", "until") and value is not None:
            other = "until" if key[-1] == "duration" else "duration"
            if self.origins.get(dotted((*key[:-1], other))) != origin:
                parent.pop(other, None)

    def _make_parent(self, path: str) -> tuple[Any, Key]:
        """Make the mappings that lead to a dotted path. Return the mapping or list that holds its node, and its key."""
        *sections, last = path.replace("[", ".").replace("]", "").split(".")
        node: Any = self.root
        key: Key = ()
        for text in sections:
            name = _name_in(node, text, key, path)
            key = (*key, name)
            child = _child(node, name)
            if not isinstance(child, dict | list):
                unset = child in (None, MISSING)
                require(unset, f"{path} cannot be set, because {dotted(key)} is {child!r}, not a mapping.")
                node[name] = {}
                self.origins[dotted(key)] = COMMAND_LINE
            node = node[name]
        return node, (*key, _name_in(node, last, key, path))


def _child(node: Any, name: Any) -> Any:
    return node[name] if isinstance(node, list) else node.get(name)


def _name_in(node: Any, text: str, key: Key, path: str) -> str | int:
    """What a part of a dotted path means in the node at `key`: a name, an index, or a name that is a number."""
    if isinstance(node, list):
        require(text.isdigit() and int(text) < len(node), f"{path}: {dotted(key)} is a list of {len(node)}.")
        return int(text)
    return int(text) if text.isdigit() and int(text) in node else text


def _drop_arguments(node: dict[Any, Any], key: Key) -> None:
    """Empty a node. Parameter groups stay, as they are not the target's, unless they bring an optimizer."""
    groups = node.get("groups") if key[-1:] == ("optimizer",) else None
    kept = {name: group for name, group in (groups or {}).items() if "optimizer" not in (group or {})}
    node.clear()
    if kept:
        node["groups"] = kept


def _has_new_names(new: object, old: object) -> bool:
    return isinstance(new, Mapping) and isinstance(old, dict) and not set(new) <= set(old)
