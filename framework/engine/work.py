"""The microbatches of one update: what the task gets, and what it must give back."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from framework.compat.torch_ops import run_backward
from framework.core.errors import RunError
from framework.core.events import BackwardDone, BatchReady, LossComputed
from framework.core.loss import Loss, Microbatch, Task
from framework.core.tensors import constant
from framework.metrics.readings import Reading, read_task_result

if TYPE_CHECKING:
    from framework.engine.run import Run

_INSPECTED_STEPS = 3


class Microbatches:
    """See `framework.parallel.strategy.Microbatches`."""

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
        scalar, scale, readings = read_task_result(result, part.size, self.run.progress.step < _INSPECTED_STEPS)
        if part.filler:
            return scalar, 0
        weight = readings[0].weight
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
        run_backward((scalar,), (seed,), False, False, ())

    def done(self, index: int) -> None:
        if self.listening:
            self._emit(BackwardDone, index)
