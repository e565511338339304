"""What one microbatch reported, kept on the device until someone needs the numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core.errors import RunError
from framework.core.loss import Loss, Max, Mean, Min, Sum
from framework.core.tensors import read_numbers

_FORM = 'Return Loss(total, weight), such as Loss(F.cross_entropy(..., reduction="sum"), count), or a bare mean.'
_MEAN, _SUM = 1, 2  # how torch's losses note their reduction


@dataclass(slots=True)
class Reading:
    """One number that one microbatch reported. A torchmetrics object gives its state as value, and itself as weight."""

    name: str
    kind: str
    value: Any
    weight: Any


_KINDS: dict[type, tuple[str, Any]] = {Sum: ("sum", torch.sum), Max: ("max", torch.max), Min: ("min", torch.min)}


def read_task_result(result: Any, size: int, inspect: bool = False) -> tuple[Tensor, int, list[Reading]]:
    """A scalar, the factor that makes it the microbatch's total, and the readings. The first of those is the loss."""
    loss = result if isinstance(result, Loss) else None
    scalar = loss.total if loss else result
    if not isinstance(scalar, Tensor):
        what = "nothing" if result is None else f"a {type(scalar).__name__}" + " as Loss.total" * bool(loss)
        raise RunError(f"The task returned {what}. {_FORM}")
    if scalar.ndim:
        if scalar.numel() != 1:
            raise RunError(f"The task's loss has shape {tuple(scalar.shape)}, and must be one number. {_FORM}")
        scalar = scalar.reshape(())
        loss = loss and Loss(scalar, loss.weight, loss.metrics)
    if inspect:
        _inspect(scalar.grad_fn, loss)
    return (
        (scalar, 1, take_readings(loss))
        if loss
        else (scalar, size, [Reading("loss", "average", scalar.detach(), size)])
    )


def _inspect(node: Any, loss: Loss | None) -> None:
    """The last operation often shows that a mean and a sum have been confused."""
    reduction = getattr(node, "_saved_reduction", None)
    if loss is None:
        if reduction == _SUM:
            raise RunError(f"The task returned a bare sum, but a bare tensor must be a mean. {_FORM}")
        return
    name = type(node).__name__
    plain_mean = name == "MeanBackward0" and "Sum" not in type(node.next_functions[0][0]).__name__
    if (reduction == _MEAN or plain_mean) and torch.as_tensor(loss.weight).sum() > 1:
        raise RunError(f"Loss.total is a mean, but it must be the sum that Loss.weight counts. {_FORM}")


def take_readings(loss: Loss) -> list[Reading]:
    weight = _scalar(loss.weight, "Loss.weight")
    readings: list[Reading] = [Reading("loss", "mean", loss.total.detach(), weight)]
    if loss.metrics:
        if "loss" in loss.metrics:
            raise RunError("A metric cannot be named loss: that name belongs to Loss.total.")
        _walk(loss.metrics, "", weight, readings)
    return readings


def _walk(metrics: Mapping[str, Any], prefix: str, weight: Any, readings: list[Reading]) -> None:
    for key, metric in metrics.items():
        name = f"{prefix}{key}"
        if isinstance(metric, Mean):
            readings.append(Reading(name, "mean", _scalar(metric.total, name), _scalar(metric.weight, name)))
        elif type(metric) in _KINDS:
            kind, over = _KINDS[type(metric)]
            if not isinstance(metric.value, Tensor):
                readings.append(Reading(name, kind, _scalar(metric.value, name), None))
            elif metric.value.numel():
                readings.append(Reading(name, kind, over(metric.value.detach()), None))
        elif hasattr(metric, "metric_state") and not hasattr(metric, "items"):
            # The object is emptied each time, so one can serve training, evaluation and fillers alike.
            state = {
                slot: list(value) if isinstance(value, list) else value for slot, value in metric.metric_state.items()
            }
            metric.reset()
            readings.append(Reading(name, "library", state, metric))
        elif hasattr(metric, "items"):
            _walk(metric, f"{name}/", weight, readings)
        elif metric is not None:
            readings.append(Reading(name, "mean", _scalar(metric, name), weight))


def _scalar(value: Any, name: str) -> Any:
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return value.detach() if value.requires_grad else value
        if value.numel() == 1:
            return value.detach().reshape(())
        raise RunError(f"{name} must be one number, but has shape {tuple(value.shape)}. Sum it.")
    if isinstance(value, int | float):
        return value
    if getattr(value, "size", None) == 1:
        return value.item()
    raise RunError(f"{name} must be a number or a tensor, not {type(value).__name__}.")


def to_host(lists: list[list[Reading]]) -> list[list[Reading]]:
    """The same readings with Python numbers, for one read of the device per dtype."""
    numbers = iter(
        read_numbers([part for readings in lists for each in readings for part in (each.value, each.weight)])
    )
    return [[_summed(one.name, one.kind, next(numbers), next(numbers)) for one in each] for each in lists]


def _summed(name: str, kind: str, value: Any, weight: Any) -> Reading:
    """An `average` is a mean whose value has yet to be multiplied by its weight."""
    return Reading(name, "mean", value * weight, weight) if kind == "average" else Reading(name, kind, value, weight)
