"""The gradient noise scale (McCandlish and others, 2018), at which noise equals signal, and a batch that follows it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from framework import BackwardDone, Callback, GradientsUnscaled, LossComputed, RunStart, RunView, Set, StepDone
from framework.core.errors import require, require_count, require_positive
from framework.core.tensors import local_tensor
from framework.data import FixedAccumulation


@dataclass(frozen=True)
class _Estimate:
    variance: float  # of the step's gradient
    signal: float  # the squared norm of the true gradient
    examples_before: int  # in the run, so that the step's own can be counted


class NoiseScale:
    """Compares the gradients of a step's microbatches, over all ranks, with their weighted mean.

    One step's estimates of noise and signal are unbiased but rough, so each is a moving average, of which a
    measurement keeps the share `smoothing`.
    """

    def __init__(self, smoothing: float):
        self.smoothing = smoothing
        self.noise = 0.0
        self.signal = 0.0
        self._microbatches: list[tuple[Tensor | float, list[Tensor]]] = []  # each one's weight and gradient norms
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
            norms: list[Tensor] = []
            self._microbatches.append((event.loss.weight, norms))
            for node in _accumulators(event.loss.total):
                self._hooks.append(node.register_prehook(lambda gradients: norms.extend(_norms(gradients))))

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
        microbatches = [(float(weight), _sum_of_squares(norms)) for weight, norms in self._microbatches]
        self._microbatches = []
        reduced_square = _sum_of_squares(list(_norms(entry.parameter.grad for entry in run.owned_parameters())))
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


def _norms(gradients: Iterable[Tensor | None]) -> Iterator[Tensor]:
    for gradient in gradients:
        if gradient is not None:
            local = local_tensor(gradient)
            values = local.coalesce().values() if local.is_sparse else local
            yield torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float64))


def _sum_of_squares(norms: list[Tensor]) -> float:
    return float(torch.stack(norms).square().sum()) if norms else 0.0


class BatchGrowth(Callback):
    """Doubles the batch size whenever the gradient noise scale has grown enough. It leaves the learning rate alone.

    A fixed accumulation doubles too, so that a microbatch needs no more memory than at the start.

    Args:
        largest: The batch size that is never exceeded.
        fraction: The batch doubles when this share of the noise scale reaches the doubled size.
        every: The steps between two measurements of the noise scale.
        measurements: How many measurements are averaged before each doubling.
    """

    def __init__(self, largest: int = 4096, fraction: float = 1.0, every: int = 5, measurements: int = 20):
        require_count("batch_growth.largest", largest)
        require_positive("batch_growth.fraction", fraction)
        require_count("batch_growth.every", every)
        require_count("batch_growth.measurements", measurements)
        self.largest = largest
        self.fraction = fraction
        self.listen_every = every
        self.measurements = measurements
        self._noise = NoiseScale(1 - 1 / measurements)
        self._measured = 0  # since the last doubling

    def on_run_start(self, event: RunStart) -> Set | None:
        run = event.run
        if not event.resumed:
            self._noise = NoiseScale(self._noise.smoothing)
            self._measured = 0
        if NoiseScale.measurable(run):
            return None
        require(
            run.data_parallel and not run.has_step_function,
            "batch_growth cannot measure the noise under tensor or pipeline parallelism, or with a step function.",
        )
        require(
            isinstance(run.accumulation, FixedAccumulation) and run.batch_size > 1,
            "batch_growth compares microbatches, so it needs two. Set accumulation.size below the batch size.",
        )
        return Set("accumulation", 2, "the noise scale needs two microbatches")

    def on_loss_computed(self, event: LossComputed) -> None:
        self._noise.before_backward(event)

    def on_backward_done(self, event: BackwardDone) -> None:
        self._noise.remove_hooks()

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        self._noise.before_update(event)

    def on_step_done(self, event: StepDone) -> list[Set] | None:
        run = event.run
        scale = self._noise.after_update(event)
        self._measured += event.applied
        if scale is None:
            return None
        event.log({"batch_growth/noise_scale": scale, "batch_growth/batch_size": run.batch_size})
        _, highest = run.bounds["batch_size"]
        limit = min(self.largest, self.fraction * scale, highest, run.dataset_length or math.inf)
        if self._measured < self.measurements or 2 * run.batch_size > limit:
            return None
        self._measured = 0
        reason = f"the noise scale is {scale:.0f}"
        changes = [Set("batch_size", 2 * run.batch_size, reason)]
        if isinstance(run.accumulation, FixedAccumulation):
            changes.append(Set("accumulation", 2 * run.accumulation.steps, reason))
        return changes

    def close(self) -> None:
        """Remove any hooks that a failed step left."""
        self._noise.remove_hooks()

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise.state_dict(), "measured": self._measured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noise.load_state_dict(state["noise"])
        self._measured = state["measured"]
