"""The gradient noise scale (McCandlish and others, 2018): the batch size at which noise equals signal."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from framework.callbacks.probes import counted, data_parallel
from framework.core.events import GradientsUnscaled, LossComputed, StepDone
from framework.core.tensors import local
from framework.engine.run import Run


class NoiseScale:
    """Compares the gradients of a step's microbatches, over all ranks, with their weighted mean.

    One step's estimates of noise and signal are unbiased but rough, so each is a moving average.
    """

    def __init__(self, smoothing: float):
        self.smoothing = smoothing
        self.noise = self.signal = 0.0
        self._parts: list[tuple[Any, list[Tensor]]] = []  # each microbatch's weight, and its gradients' norms
        self._hooks: list[Any] = []
        self._estimate: tuple[float, float, int] | None = None

    @staticmethod
    def measurable(run: Run) -> bool:
        return data_parallel(run) and not run.settings.step and run.world.size * run.feed.division.microbatches > 1

    def before_backward(self, event: LossComputed) -> None:
        self.unhook()
        if event.microbatch == 0:
            self._parts = []
        if self.measurable(event.run):
            norms: list[Tensor] = []
            self._parts.append((event.loss.weight, norms))

            def see(gradients: tuple[Tensor | None, ...]) -> None:
                norms.extend(_norm(each) for each in gradients if each is not None)

            self._hooks = [node.register_prehook(see) for node in _accumulators(event.loss.total)]

    def unhook(self) -> None:
        """After each backward pass: DDP and FSDP keep the nodes, and a filler's pass would reach them."""
        while self._hooks:
            self._hooks.pop().remove()

    def before_update(self, event: GradientsUnscaled) -> None:
        """All ranks must call this together."""
        run, self._estimate = event.run, None
        if not self.measurable(run):
            return
        mine, self._parts = [(float(weight), _squared(norms)) for weight, norms in self._parts], []
        reduced = _squared([_norm(local(e.parameter.grad)) for e in counted(run) if e.parameter.grad is not None])
        views = run.world.all_gather_object((mine, reduced))
        parts = [(weight, squared) for theirs, _ in views for weight, squared in theirs if weight]
        if len(parts) < 2:
            return
        total = sum(weight for weight, _ in parts)
        divisor = float(event.gradients.divisor_of(next(entry for entry in run.catalog if entry.group)))
        loss_scale = divisor * run.layout.reduction_divisor / total
        whole = sum(squared for _, squared in views) / divisor**2
        # As in an analysis of variance, where groups have unequal sizes.
        between = sum(squared / weight for weight, squared in parts) / loss_scale**2 - total * whole
        variance = between / (len(parts) - 1) / total  # of this step's gradient
        self._estimate = (variance, whole - variance, run.progress.examples)

    def after_update(self, event: StepDone) -> float | None:
        """In examples. None if this step gave no estimate, or no signal shows through the noise."""
        if self._estimate is None or not event.applied:
            return None
        variance, signal, examples_before = self._estimate
        self.noise = self.smoothing * self.noise + variance * (event.run.progress.examples - examples_before)
        self.signal = self.smoothing * self.signal + signal
        return max(self.noise, 0) / self.signal if self.signal > 0 else None

    def state_dict(self) -> dict[str, float]:
        return {"noise": self.noise, "signal": self.signal}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.noise, self.signal = state["noise"], state["signal"]


def _accumulators(loss: Tensor) -> Iterator[Any]:
    """The graph's nodes that add to a parameter's `.grad`. What enters them is one microbatch's own gradient.

    Under FSDP they belong to the gathered parameters, which a hook on the model's own would never see.
    """
    waiting, seen = [loss.grad_fn], {None, loss.grad_fn}
    while waiting and (node := waiting.pop()):
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            yield node
        following = [each for each in dict.fromkeys(each for each, _ in node.next_functions) if each not in seen]
        seen.update(following)
        waiting += following


def _norm(tensor: Tensor) -> Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float64))


def _squared(norms: list[Tensor]) -> float:
    return float(torch.stack(norms).square().sum()) if norms else 0.0
