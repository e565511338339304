"""The microbatches of one update: what the task gets, and what it must give back."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from framework.core.errors import RunError
from framework.core.events import BackwardDone, BatchReady, LossComputed
from framework.core.loss import Loss, Microbatch, Task
from framework.core.tensors import constant
from framework.metrics.readings import Reading, take_readings

if TYPE_CHECKING:
    from framework.engine.run import Run

_FORM = 'Return Loss(total, weight), such as Loss(F.cross_entropy(..., reduction="sum"), count), or a bare mean.'
_MEAN, _SUM = 1, 2  # how torch's losses note their reduction
_INSPECTED_STEPS = 3


def read_result(result: Any, size: int, inspect: bool = False) -> tuple[Tensor, int, list[Reading]]:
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
    return (scalar, 1, take_readings(loss)) if loss else (scalar, size, [("loss", "average", scalar.detach(), size)])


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


class Microbatches:
    """See `framework.parallel.strategy.Work`."""

    def __init__(self, run: Run, parts: list[Microbatch], task: Task, factor: Any, listening: Collection[type]):
        self.run, self.parts, self.task, self.factor, self.listening = run, parts, task, factor, listening
        self.count, self.autocast = len(parts), run.autocast
        self.weight: Any = 0
        self.readings: list[Reading] = []
        self._shown: dict[int, Any] = {}

    def _emit(self, kind: type, index: int, **fields: Any) -> None:
        if kind in self.listening and not self.parts[index].filler:
            self.run.listeners.emit(kind, microbatch=index, **fields)

    def batch(self, index: int) -> Any:
        batch = self.run.to_device(self.parts[index].batch)
        if self.listening:
            self._shown[index] = batch
            self._emit(BatchReady, index, batch=batch)
        return batch

    def _record(self, index: int, result: Any) -> tuple[Tensor, Any]:
        """Gives a scalar, and the factor of its gradient."""
        part = self.parts[index]
        scalar, scale, readings = read_result(result, part.size, self.run.progress.step < _INSPECTED_STEPS)
        if part.filler:
            return scalar, 0
        weight = readings[0][3]
        if not scalar.requires_grad and weight != 0:
            raise RunError("The loss does not depend on any trainable parameter. Was it detached, or all frozen?")
        if isinstance(weight, Tensor) and (self.count > 1 or weight.device != self.run.world.device):
            weight = weight.to(self.run.world.device, torch.float64, non_blocking=True)
        self.weight = weight + self.weight if self.readings else weight
        self.readings += readings
        if self.listening:
            loss = result if isinstance(result, Loss) else Loss(scalar * scale, scale)
            self._emit(LossComputed, index, batch=self._shown.pop(index), loss=loss)
        return scalar, scale if self.factor is None else self.factor * scale

    def root(self, index: int, result: Any) -> Tensor:
        scalar, scale = self._record(index, result)
        return scalar * scale

    def backpropagate(self, index: int, result: Any) -> None:
        scalar, scale = self._record(index, result)
        if not scalar.requires_grad:
            return
        if type(scalar) is not Tensor or scalar.dtype.itemsize < 4:
            (scalar * scale).backward()
            return
        # The engine itself: on a small model, the checks in `backward()` are a tenth of the pass.
        seed = scale if isinstance(scale, Tensor) else constant(scale, scalar.dtype, scalar.device)
        _engine_run_backward((scalar,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)

    def done(self, index: int) -> None:
        if self.listening:
            self._emit(BackwardDone, index)
