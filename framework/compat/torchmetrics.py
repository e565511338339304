"""Merging the states of torchmetrics objects, and computing from a state. This module does not import torchmetrics.

The public `merge_state` refuses metrics with `full_state_update`, and averages "mean" states two at a time.
"""

import copy
from typing import Any

import torch

State = dict[str, Any]  # what `metric.metric_state` returns


def unsynchronised_copy(metric: Any) -> Any:
    """Return an empty copy on the CPU, whose `compute` involves no other rank."""
    copied = copy.deepcopy(metric).cpu()
    copied.reset()
    copied.sync_on_compute = False
    copied._to_sync = False
    return copied


def merge_states(metric: Any, states: list[State]) -> State:
    """Merge states as torchmetrics merges those of several ranks."""
    merged: State = {}
    for name, reduction in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif getattr(reduction, "__name__", "") == "dim_zero_cat":
            merged[name] = reduction(values)
        else:
            stacked = torch.stack(torch.broadcast_tensors(*values))
            merged[name] = reduction(stacked) if reduction else stacked
    return merged


def merges_incrementally(metric: Any) -> bool:
    """Return whether merging states two at a time gives what merging them all at once would."""
    associative = ("dim_zero_sum", "dim_zero_max", "dim_zero_min")
    return all(getattr(reduction, "__name__", "") in associative for reduction in metric._reductions.values())


def compute_from(metric: Any, state: State) -> Any:
    """Return the metric's value for a state, and leave the metric empty."""
    metric.reset()
    for name, value in state.items():
        setattr(metric, name, value)
    metric._update_count = 1  # Otherwise `compute` warns that `update` was never called.
    result = metric.compute()
    metric.reset()
    return result
