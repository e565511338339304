"""Reading what a task returned for one microbatch. The numbers stay on the device until someone needs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from framework.compat.torch_ops import loss_reduction
from framework.core.errors import RunError
from framework.core.loss import Loss, Max, Mean, Min, Sum
from framework.core.tensors import read_numbers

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

    Returns:
        The scalar to backpropagate, the factor that makes it the microbatch's total, and the readings, of which the
        first is the loss.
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
