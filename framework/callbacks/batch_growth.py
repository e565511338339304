"""Growing the batch as the gradient gets noisier."""

import math
from typing import Any

from framework import BackwardDone, Callback, GradientsUnscaled, LossComputed, RunStart, Set, StepDone
from framework.callbacks.noise import NoiseScale
from framework.core.errors import require, require_count, require_positive
from framework.data import FixedAccumulation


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
