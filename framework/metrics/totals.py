"""Running totals of metrics, and their reduction over ranks. They are Python numbers, which keeps counts exact."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from framework.compat.torchmetrics import compute_from, merge_states, merges_incrementally, unsynchronised_copy
from framework.core.errors import RunError
from framework.core.tensors import map_tensors
from framework.distributed.world import World
from framework.metrics.readings import Kind, Reading


class Totals:
    """The sums of many microbatches' readings, by the name of the metric."""

    def __init__(self) -> None:
        # Each entry is [kind, value, weight], as checkpoints store it. A torchmetrics value is a list of states.
        self.entries: dict[str, list[Any]] = {}
        self._torchmetrics: dict[str, Any] = {}  # an empty copy of each torchmetrics object, to compute with

    def add(self, readings: Iterable[Reading]) -> None:
        """Add readings that have been through `to_host`."""
        for reading in readings:
            if reading.kind == "library":
                if reading.name not in self._torchmetrics:
                    self._torchmetrics[reading.name] = unsynchronised_copy(reading.weight)
                state = map_tensors(reading.value, lambda tensor: tensor.detach().cpu())
                self._merge(reading.name, "library", [state], None)
            else:
                value = 0 if reading.weight == 0 else reading.value  # A total over nothing may be 0 / 0.
                self._merge(reading.name, reading.kind, value, reading.weight)

    def absorb(self, entries: Mapping[str, list[Any]]) -> None:
        """Add the `entries` of other totals, or a `state_dict`."""
        for name, (kind, value, weight) in entries.items():
            self._merge(name, kind, value, weight)

    def _merge(self, name: str, kind: Kind, value: Any, weight: Any) -> None:
        if name not in self.entries:
            self.entries[name] = [kind, list(value) if kind == "library" else value, weight]
            return
        earlier_kind, total, total_weight = self.entries[name]
        if earlier_kind != kind:
            raise RunError(f"The metric {name} is reported both as a {earlier_kind} and as a {kind}.")
        if kind == "mean":
            total += value
            total_weight += weight
        elif kind == "sum":
            total += value
        elif kind == "library":
            total.extend(value)
            metric = self._torchmetrics.get(name)
            if metric is not None and merges_incrementally(metric):
                total = [merge_states(metric, total)]
        elif math.isnan(value):  # Python's max and min keep a NaN only as their first argument.
            total = value
        else:
            total = max(total, value) if kind == "max" else min(total, value)
        self.entries[name] = [kind, total, total_weight]

    def state_dict(self) -> dict[str, list[Any]]:
        return self.entries

    def reduce(self, world: World) -> "Totals":
        """Return the totals of all ranks, and empty these. Collective. Ranks need not have the same names."""
        gathered = world.all_gather_object((self.entries, self._torchmetrics))
        self.entries = {}
        combined = Totals()
        for entries, torchmetrics in gathered:
            combined._torchmetrics |= torchmetrics
            combined.absorb(entries)
        return combined

    def values(self, prefix: str) -> dict[str, float]:
        """Return each metric's value as `PREFIX/NAME`. A mean that has no weight has no value."""
        values: dict[str, float] = {}
        for name, (kind, total, weight) in self.entries.items():
            key = f"{prefix}/{name}"
            if kind == "library":
                metric = self._torchmetrics.get(name)  # After a resume, it is unknown until it is next reported.
                if metric is not None:
                    state = merge_states(metric, total) if len(total) > 1 else total[0]
                    values |= _flatten(key, compute_from(metric, state))
            elif kind != "mean":
                values[key] = total
            elif weight:
                values[key] = total / weight
        return values


def _flatten(key: str, result: Any) -> dict[str, float]:
    """Give each number of a nested result its own key, such as `KEY/0` for the first class."""
    if isinstance(result, Tensor):
        result = result.tolist()
    if not isinstance(result, Mapping | list | tuple):
        return {key: result}
    parts = result.items() if isinstance(result, Mapping) else enumerate(result)
    return {name: value for part, inner in parts for name, value in _flatten(f"{key}/{part}", inner).items()}
