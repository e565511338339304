"""The gradient noise scale (McCandlish and others, 2018): the batch size at which noise equals signal."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from framework import GradientsUnscaled, LossComputed, RunView, StepDone
from framework.core.tensors import local_tensor


@dataclass
class _MicrobatchGradient:
    weight: Tensor | float
    norms: list[Tensor] = field(default_factory=list)  # one for each parameter

    def add(self, gradients: tuple[Tensor | None, ...]) -> None:
        self.norms += [_norm(gradient) for gradient in gradients if gradient is not None]


@dataclass(frozen=True)
class _Estimate:
    variance: float  # of the step's gradient
    signal: float  # the squared norm of the true gradient
    examples_before: int  # in the run, so that the step's own can be counted


class NoiseScale:
    """Compares the gradients of a step's microbatches, over all ranks, with their weighted mean.

    One step's estimates of noise and signal are unbiased but rough, so each is a moving average.

    Args:
        smoothing: The share of those averages that each measurement keeps.
    """

    def __init__(self, smoothing: float):
        self.smoothing = smoothing
        self.noise = 0.0
        self.signal = 0.0
        self._microbatches: list[_MicrobatchGradient] = []
        self._hooks: list[RemovableHandle] = []
        self._estimate: _Estimate | None = None

    @staticmethod
    def measurable(run: RunView) -> bool:
        """Whether a step has at least two gradients of the same loss to compare."""
        return run.data_parallel and not run.has_step_function and run.world.size * run.microbatches > 1

    def before_backward(self, event: LossComputed) -> None:
        """Have the coming backward pass report the norms of its own gradients."""
        self.remove_hooks()
        if event.microbatch == 0:
            self._microbatches = []
        if self.measurable(event.run):
            gradient = _MicrobatchGradient(event.loss.weight)
            self._microbatches.append(gradient)
            self._hooks = [node.register_prehook(gradient.add) for node in _accumulators(event.loss.total)]

    def remove_hooks(self) -> None:
        """Call this after each backward pass. DDP and FSDP keep the nodes, and a filler's pass would reach them."""
        while self._hooks:
            self._hooks.pop().remove()

    def before_update(self, event: GradientsUnscaled) -> None:
        """Estimate this step's noise and signal. This is collective."""
        run = event.run
        self._estimate = None
        if not self.measurable(run):
            return
        microbatches = [(float(each.weight), _sum_of_squares(each.norms)) for each in self._microbatches]
        self._microbatches = []
        reduced = (entry.parameter.grad for entry in run.owned_parameters())
        reduced_square = _sum_of_squares(
            [_norm(local_tensor(gradient)) for gradient in reduced if gradient is not None]
        )
        by_rank = run.world.all_gather_object((microbatches, reduced_square))
        parts = [(weight, square) for theirs, _ in by_rank for weight, square in theirs if weight]
        if len(parts) < 2:
            return
        total_weight = sum(weight for weight, _ in parts)
        divisor = event.divisor(next(entry.name for entry in run.catalog if entry.group))
        loss_scale = divisor * run.reduction_divisor / total_weight
        mean_square = sum(square for _, square in by_rank) / divisor**2
        # This is the sum of squares between groups, as in an analysis of variance with groups of unequal size.
        between = sum(square / weight for weight, square in parts) / loss_scale**2 - total_weight * mean_square
        variance = between / (len(parts) - 1) / total_weight
        self._estimate = _Estimate(variance, mean_square - variance, run.progress.examples)

    def after_update(self, event: StepDone) -> float | None:
        """The noise scale in examples. It is None if this step gave no estimate, or no signal shows in the noise."""
        if self._estimate is None or not event.applied:
            return None
        examples = event.run.progress.examples - self._estimate.examples_before
        self.noise = self.smoothing * self.noise + self._estimate.variance * examples
        self.signal = self.smoothing * self.signal + self._estimate.signal
        return max(self.noise, 0) / self.signal if self.signal > 0 else None

    def state_dict(self) -> dict[str, float]:
        return {"noise": self.noise, "signal": self.signal}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.noise = state["noise"]
        self.signal = state["signal"]


def _accumulators(loss: Tensor) -> Iterator[Node]:
    """The graph's nodes that add to a parameter's `.grad`. What enters them is one microbatch's own gradient.

    Under FSDP they belong to the gathered parameters, which a hook on the model's own would never see.
    """
    waiting = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while waiting and (node := waiting.pop()):
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            yield node
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                waiting.append(following)


def _norm(tensor: Tensor) -> Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float64))


def _sum_of_squares(norms: list[Tensor]) -> float:
    return float(torch.stack(norms).square().sum()) if norms else 0.0
