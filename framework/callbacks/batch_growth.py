"""Growing the batch as the gradient gets noisier."""

from typing import Any

from framework.callbacks.noise import NoiseScale
from framework.callbacks.probes import data_parallel
from framework.core.directives import Set
from framework.core.errors import require, require_count, require_positive
from framework.core.events import BackwardDone, GradientsUnscaled, LossComputed, RunStart, StepDone
from framework.data import FixedAccumulation


class BatchGrowth:
    """Doubles the batch, up to `largest`, whenever `fraction` of the noise scale is at least the doubled size.

    The scale is measured at every `every`-th step, and averaged over `measurements` before each doubling.
    A fixed accumulation doubles too, so that a microbatch needs no more memory than at the start.
    """

    def __init__(self, largest: int = 4096, fraction: float = 1.0, every: int = 5, measurements: int = 20):
        require_count("batch_growth.largest", largest)
        require_positive("batch_growth.fraction", fraction)
        require_count("batch_growth.every", every)
        require_count("batch_growth.measurements", measurements)
        self.largest, self.fraction, self.listen_every, self.measurements = largest, fraction, every, measurements
        self._noise = NoiseScale(1 - 1 / measurements)
        self._measured = 0  # since the last doubling

    def on_run_start(self, event: RunStart) -> Set | None:
        run = event.run
        if not event.step:
            self._noise, self._measured = NoiseScale(self._noise.smoothing), 0
        if NoiseScale.measurable(run):
            return None
        require(
            data_parallel(run) and not run.settings.step,
            "batch_growth cannot measure the noise under tensor or pipeline parallelism, or with a step function.",
        )
        require(
            isinstance(run.live.accumulation, FixedAccumulation) and run.live.batch_size > 1,
            "batch_growth compares microbatches, so it needs two. Set accumulation.size below the batch size.",
        )
        return Set("accumulation", 2, "the noise scale needs two microbatches")

    def on_loss_computed(self, event: LossComputed) -> None:
        self._noise.before_backward(event)

    def on_backward_done(self, event: BackwardDone) -> None:
        self._noise.unhook()

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        self._noise.before_update(event)

    def on_step_done(self, event: StepDone) -> list[Set] | None:
        live, scale = event.run.live, self._noise.after_update(event)
        self._measured += event.applied
        if scale is None:
            return None
        event.log({"batch_growth/noise_scale": scale, "batch_growth/batch_size": live.batch_size})
        limits = (self.largest, self.fraction * scale, live.bounds["batch_size"][1], event.run.feed.source.length)
        if self._measured < self.measurements or 2 * live.batch_size > min(each for each in limits if each is not None):
            return None
        self._measured, reason = 0, f"the noise scale is {scale:.0f}"
        changes = [Set("batch_size", 2 * live.batch_size, reason)]
        if isinstance(live.accumulation, FixedAccumulation):
            changes.append(Set("accumulation", 2 * live.accumulation.steps, reason))
        return changes

    def close(self) -> None:
        self._noise.unhook()

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise.state_dict(), "measured": self._measured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noise.load_state_dict(state["noise"])
        self._measured = state["measured"]
