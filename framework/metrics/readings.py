"""What one microbatch reported, kept on the device until someone needs the numbers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from framework.core.errors import RunError
from framework.core.loss import Loss, Max, Mean, Min, Sum
from framework.core.tensors import read_numbers

# The name, the kind, the value, and the weight of a mean. Of a torchmetrics object, its state and itself.
Reading = tuple[str, str, Any, Any]

_KINDS: dict[type, tuple[str, Any]] = {Sum: ("sum", torch.sum), Max: ("max", torch.max), Min: ("min", torch.min)}


def take_readings(loss: Loss) -> list[Reading]:
    weight = _scalar(loss.weight, "Loss.weight")
    readings: list[Reading] = [("loss", "mean", loss.total.detach(), weight)]
    if loss.metrics:
        if "loss" in loss.metrics:
            raise RunError("A metric cannot be named loss: that name belongs to Loss.total.")
        _walk(loss.metrics, "", weight, readings)
    return readings


def _walk(metrics: Mapping[str, Any], prefix: str, weight: Any, readings: list[Reading]) -> None:
    for key, metric in metrics.items():
        name = f"{prefix}{key}"
        if isinstance(metric, Mean):
            readings.append((name, "mean", _scalar(metric.total, name), _scalar(metric.weight, name)))
        elif type(metric) in _KINDS:
            kind, over = _KINDS[type(metric)]
            if not isinstance(metric.value, Tensor):
                readings.append((name, kind, _scalar(metric.value, name), None))
            elif metric.value.numel():
                readings.append((name, kind, over(metric.value.detach()), None))
        elif hasattr(metric, "metric_state") and not hasattr(metric, "items"):
            # The object is emptied each time, so one can serve training, evaluation and fillers alike.
            state = {
                slot: list(value) if isinstance(value, list) else value for slot, value in metric.metric_state.items()
            }
            metric.reset()
            readings.append((name, "library", state, metric))
        elif hasattr(metric, "items"):
            _walk(metric, f"{name}/", weight, readings)
        elif metric is not None:
            readings.append((name, "mean", _scalar(metric, name), weight))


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
    numbers = iter(read_numbers([part for readings in lists for reading in readings for part in reading[2:]]))
    return [[_summed(name, kind, next(numbers), next(numbers)) for name, kind, _, _ in each] for each in lists]


def _summed(name: str, kind: str, value: Any, weight: Any) -> Reading:
    """An `average` is a mean whose value has yet to be multiplied by its weight."""
    return (name, "mean", value * weight, weight) if kind == "average" else (name, kind, value, weight)
