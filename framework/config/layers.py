"""Precedence: how the files that apply to a job are merged. Later layers win, with the exceptions stated here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.config import CONF
from framework.config.experiments import EXPERIMENT, Lineage
from framework.config.schema import NAMED_GROUPS
from framework.config.tree import STORED_CONFIG, ConfigTree, Key, leaves


@dataclass(frozen=True)
class Layer:
    """The content of one config file, placed in its package."""

    group: str  # such as optimizer or experiment; empty for the base and the primary config
    option: str
    origin: str  # what error messages call it
    content: Mapping[str, Any]


def merge_layers(layers: Sequence[Layer], chosen_groups: set[str], lineage: Lineage) -> ConfigTree:
    """Merge the layers in order. `chosen_groups` are those in which the command line chooses an option.

    An experiment comes after the options, so that it can tune them. But an option may be chosen later than an
    experiment was written: on the command line, or by an experiment that extends it. That choice must hold.
    """
    tree = ConfigTree()
    for layer in layers:
        if layer.group != EXPERIMENT:
            tree.merge(layer.content, layer.origin)
            continue
        chosen_later = chosen_groups | _chosen_by_descendants(layer.option, lineage)
        content = _without_deselected(layer.content, tree, chosen_later & NAMED_GROUPS)
        tree.merge(content, layer.origin, protected=_target_nodes(layers, chosen_later))
    return tree


def with_stored_config(layers: Sequence[Layer], chosen_groups: set[str], stored: Mapping[str, Any]) -> list[Layer]:
    """Put a run's stored config in the place of the experiment and of the options that are only defaults."""
    content = {key: value for key, value in stored.items() if key not in chosen_groups & NAMED_GROUPS}
    kept = [layer for layer in layers if not layer.group or layer.group in chosen_groups]
    return [
        *(layer for layer in kept if layer.group != "debug"),
        Layer(EXPERIMENT, "", STORED_CONFIG, content),
        *(layer for layer in kept if layer.group == "debug"),  # These are meant to override the experiment.
    ]


def _chosen_by_descendants(experiment: str, lineage: Lineage) -> set[str]:
    """The groups in which the experiments that extend this one choose an option."""
    names = list(lineage)
    descendants = names[names.index(experiment) + 1 :] if experiment in lineage else []
    return {group for name in descendants for group in lineage[name]}


def _target_nodes(layers: Sequence[Layer], groups: set[str]) -> set[Key]:
    """The nodes to which the options of these groups give a `_target_`."""
    options = [layer for layer in layers if layer.group in groups and layer.group != EXPERIMENT]
    return {key[:-1] for option in options for key, _ in leaves(option.content) if key[-1] == "_target_"}


def _without_deselected(content: Mapping[str, Any], tree: ConfigTree, groups: set[str]) -> dict[str, Any]:
    """Leave out an experiment's settings for the trackers or callbacks that a later choice in `groups` left out."""
    content = dict(content)
    for group in groups:
        entries = content.get(group)
        if isinstance(entries, dict):
            selected = tree.root.get(group) or {}
            content[group] = {
                name: entry for name, entry in entries.items() if name in selected or not _is_selectable(group, name)
            }
    return content


def _is_selectable(group: str, name: str) -> bool:
    """A choice of trackers replaces all of them. A callback of the experiment's own is no option, so it stays."""
    return group == "tracker" or (CONF / group / f"{name}.yaml").exists()
