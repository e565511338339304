"""Running totals in Python numbers, which keeps counts exact, and their reduction over ranks."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from framework.core.errors import RunError
from framework.core.tensors import map_tensors
from framework.distributed.world import World
from framework.metrics.readings import Reading


class Totals:
    def __init__(self) -> None:
        self.entries: dict[str, list[Any]] = {}  # by name: the kind, the value and the weight
        self.library: dict[str, Any] = {}  # a private, empty copy of each torchmetrics object

    def add(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            name, kind, value, weight = reading.name, reading.kind, reading.value, reading.weight
            if kind == "library":
                if name not in self.library:
                    self.library[name] = _private_copy(weight)
                value, weight = [map_tensors(value, lambda tensor: tensor.detach().cpu())], None
            elif weight == 0:  # its total may be 0 / 0
                value = 0
            self._merge(name, kind, value, weight)

    def _merge(self, name: str, kind: str, value: Any, weight: Any) -> None:
        entry = self.entries.get(name)
        if entry is None:
            self.entries[name] = [kind, list(value) if kind == "library" else value, weight]
        elif entry[0] != kind:
            raise RunError(f"The metric {name} is reported both as a {entry[0]} and as a {kind}.")
        elif kind in ("max", "min"):
            entry[1] = value if math.isnan(value) else (max if kind == "max" else min)(entry[1], value)
        else:
            entry[1] += value
            if kind == "mean":
                entry[2] += weight
            elif kind == "library" and name in self.library:
                _fold(entry[1], self.library[name])

    def state_dict(self) -> dict[str, Any]:
        return self.entries

    def absorb(self, entries: Mapping[str, list[Any]]) -> None:
        for name, entry in entries.items():
            self._merge(name, *entry)

    def reduce(self, world: World) -> "Totals":
        """Return the totals of all ranks, and empty these. Collective. Ranks need not have the same names."""
        gathered = world.all_gather_object((self.entries, self.library))
        self.entries = {}
        combined = Totals()
        for entries, library in gathered:
            combined.library |= library
            combined.absorb(entries)
        return combined

    def values(self, prefix: str) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, (kind, value, weight) in self.entries.items():
            key = f"{prefix}/{name}"
            if kind == "library":
                if name in self.library:
                    values |= _spread(key, _compute(value, self.library[name]))
            elif kind != "mean":
                values[key] = value
            elif weight:
                values[key] = value / weight
        return values


def _private_copy(metric: Any) -> Any:
    private = copy.deepcopy(metric).cpu()
    private.reset()
    private.sync_on_compute = private._to_sync = False
    return private


def _combine(states: list[dict[str, Any]], metric: Any) -> dict[str, Any]:
    """Treat each microbatch as torchmetrics treats a rank."""
    combined: dict[str, Any] = {}
    for slot, reduction in metric._reductions.items():
        values = [state[slot] for state in states]
        if isinstance(values[0], list):
            combined[slot] = [item for value in values for item in value]
        elif getattr(reduction, "__name__", "") == "dim_zero_cat":
            combined[slot] = reduction(values)
        else:
            stacked = torch.stack(torch.broadcast_tensors(*values))
            combined[slot] = reduction(stacked) if reduction else stacked
    return combined


def _fold(states: list[dict[str, Any]], metric: Any) -> None:
    """Keep one state where merging in steps gives what merging at once would."""
    stepwise = ("dim_zero_sum", "dim_zero_max", "dim_zero_min")
    if all(getattr(reduction, "__name__", "") in stepwise for reduction in metric._reductions.values()):
        states[:] = [_combine(states, metric)]


def _compute(states: list[dict[str, Any]], metric: Any) -> Any:
    metric.reset()
    for slot, value in (_combine(states, metric) if len(states) > 1 else states[0]).items():
        setattr(metric, slot, value)
    metric._update_count = 1
    result = metric.compute()
    metric.reset()
    return result


def _spread(key: str, result: Any) -> dict[str, float]:
    if isinstance(result, Tensor):
        result = result.tolist()
    if not isinstance(result, Mapping | list | tuple):
        return {key: result}
    parts = result.items() if isinstance(result, Mapping) else enumerate(result)
    return {name: value for part, each in parts for name, value in _spread(f"{key}/{part}", each).items()}
