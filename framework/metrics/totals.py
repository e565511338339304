"""Reading what a task returned for each microbatch, and adding it up over microbatches and ranks.

Readings stay on the device until someone needs them. Totals are Python numbers, which keeps counts exact.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from framework.compat.pytorch import loss_reduction
from framework.compat.torchmetrics import compute_from, merge_states, merges_incrementally, unsynchronised_copy
from framework.core.errors import RunError
from framework.core.loss import Loss, Max, Mean, Min, Sum
from framework.core.tensors import map_tensors, read_numbers
from framework.distributed.world import World

# How a reading's value combines with others of its name:
#   mean      The value is a sum over the weight. Values and weights are added up separately.
#   average   The value is already divided by the weight. `to_host` turns it into a mean.
#   library   The value is the state of a torchmetrics object, and the object itself stands in place of a weight.
#   The other kinds have no weight.
Kind = Literal["mean", "average", "sum", "max", "min", "library"]

_ADVICE = 'Return Loss(total, weight), such as Loss(F.cross_entropy(..., reduction="sum"), count), or a bare mean.'
_UNWEIGHTED: dict[type, tuple[Kind, Callable[[Tensor], Tensor]]] = {
    Sum: ("sum", torch.sum),
    Max: ("max", torch.max),
    Min: ("min", torch.min),
}


@dataclass(slots=True)
class Reading:
    """What one microbatch reported for one metric. A number may be a Python number or a scalar tensor."""

    name: str
    kind: Kind
    value: Any
    weight: Any


def read_task_result(result: object, size: int, inspect: bool = False) -> tuple[Tensor, int, list[Reading]]:
    """Check what a task returned for a microbatch of `size` examples.

    With `inspect`, also look at the loss's last operation, to catch a mean that is given as a sum or the reverse.
    Return the scalar to backpropagate, the factor that makes it a total, and the readings, with the loss first.
    """
    loss = result if isinstance(result, Loss) else None
    scalar = result if loss is None else loss.total
    if not isinstance(scalar, Tensor):
        what = "nothing" if result is None else f"a {type(scalar).__name__}"
        where = "" if loss is None else " as Loss.total"
        raise RunError(f"The task returned {what}{where}. {_ADVICE}")
    if scalar.ndim:
        if scalar.numel() != 1:
            raise RunError(f"The task's loss has shape {tuple(scalar.shape)}, and must be one number. {_ADVICE}")
        scalar = scalar.reshape(())
        if loss is not None:
            loss = Loss(scalar, loss.weight, loss.metrics)
    if loss is None:
        if inspect and loss_reduction(scalar.grad_fn) == "sum":
            raise RunError(f"The task returned a bare sum, but a bare tensor must be a mean. {_ADVICE}")
        return scalar, size, [Reading("loss", "average", scalar.detach(), size)]
    if inspect and _is_mean(scalar) and torch.as_tensor(loss.weight).sum() > 1:
        raise RunError(f"Loss.total is a mean, but it must be the sum that Loss.weight counts. {_ADVICE}")
    return scalar, 1, take_readings(loss)


def _is_mean(scalar: Tensor) -> bool:
    """Return whether the last operation shows that a scalar is a mean. A mean of sums may be meant as a total."""
    node = scalar.grad_fn
    if node is not None and type(node).__name__ == "MeanBackward0":
        source, _ = node.next_functions[0]
        return "Sum" not in type(source).__name__
    return loss_reduction(node) == "mean"


def take_readings(loss: Loss) -> list[Reading]:
    """Return the readings of a loss and then of its metrics. This empties the torchmetrics objects among them."""
    weight = _scalar(loss.weight, "Loss.weight")
    readings = [Reading("loss", "mean", loss.total.detach(), weight)]
    if loss.metrics:
        if "loss" in loss.metrics:
            raise RunError("A metric cannot be named loss: that name belongs to Loss.total.")
        readings += _read_metrics(loss.metrics, "", weight)
    return readings


def _read_metrics(metrics: Mapping[str, Any], prefix: str, weight: Tensor | float) -> list[Reading]:
    readings = []
    for key, metric in metrics.items():
        name = f"{prefix}{key}"
        if isinstance(metric, Mean):
            readings.append(Reading(name, "mean", _scalar(metric.total, name), _scalar(metric.weight, name)))
        elif type(metric) in _UNWEIGHTED:
            kind, reduce = _UNWEIGHTED[type(metric)]
            if not isinstance(metric.value, Tensor):
                readings.append(Reading(name, kind, _scalar(metric.value, name), None))
            elif metric.value.numel():
                readings.append(Reading(name, kind, reduce(metric.value.detach()), None))
        elif hasattr(metric, "items"):  # a mapping, or a torchmetrics collection
            readings += _read_metrics(metric, f"{name}/", weight)
        elif hasattr(metric, "metric_state"):
            # The object is emptied each time, so that one can serve training, evaluation and fillers alike.
            state = {slot: list(each) if isinstance(each, list) else each for slot, each in metric.metric_state.items()}
            metric.reset()
            readings.append(Reading(name, "library", state, metric))
        elif metric is not None:
            readings.append(Reading(name, "mean", _scalar(metric, name), weight))
    return readings


def _scalar(value: Any, name: str) -> Tensor | float:
    """Return one number as a Python number or a detached tensor without dimensions, and refuse anything else."""
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return value.detach() if value.requires_grad else value
        if value.numel() == 1:
            return value.detach().reshape(())
        raise RunError(f"{name} must be one number, but has shape {tuple(value.shape)}. Sum it.")
    if isinstance(value, int | float):
        return value
    if getattr(value, "size", None) == 1:  # numpy's
        return value.item()
    raise RunError(f"{name} must be a number or a tensor, not {type(value).__name__}.")


def to_host(lists: list[list[Reading]]) -> list[list[Reading]]:
    """Return the same readings with Python numbers, at the cost of one read of the device for each dtype."""
    on_device = [number for readings in lists for each in readings for number in (each.value, each.weight)]
    numbers = iter(read_numbers(on_device))
    return [[_with_numbers(each, next(numbers), next(numbers)) for each in readings] for readings in lists]


def _with_numbers(reading: Reading, value: Any, weight: Any) -> Reading:
    if reading.kind == "average":
        return Reading(reading.name, "mean", value * weight, weight)
    return Reading(reading.name, reading.kind, value, weight)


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
