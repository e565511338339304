"""Numbers that show what each layer is doing."""

import logging
import math
from collections.abc import Sequence
from typing import Any, Literal

from framework import BackwardDone, BatchReady, Callback, GradientsUnscaled, LossComputed, RunStart, StepDone
from framework.callbacks.noise import NoiseScale
from framework.callbacks.probes import ActivationProbe, ParameterProbe, Summaries
from framework.core.errors import require, require_choice, require_count

log = logging.getLogger(__name__)


class Statistics(Callback):
    """Logs `stats/WHAT/MEASURE/LAYER` for gradients, weights, updates and activations, and `stats/noise_scale`.

    Norms, means and variances are exact, and the same on any layout. Gathering them never changes the weights.

    Args:
        every: The steps between two measurements.
        by: Whether to report each layer, or to pool the layers of each parameter group.
        quantiles: The levels to report, each from 0 to 1.
        samples: How many numbers of each tensor the quantiles and histograms come from.
        activations: Whether to measure the layers' outputs.
        histograms: Whether to send histograms to the trackers.
        noise_smoothing: The share of the noise scale's moving averages that each measurement keeps.
    """

    def __init__(
        self,
        every: int = 100,
        by: Literal["layer", "group"] = "layer",
        quantiles: Sequence[float] = (0.01, 0.5, 0.99),
        samples: int = 1024,
        activations: bool = True,
        histograms: bool = True,
        noise_smoothing: float = 0.8,
    ):
        require_count("statistics.every", every)
        require_choice("statistics.by", by, ["layer", "group"])
        require(all(0 <= level <= 1 for level in quantiles), "statistics.quantiles must each be from 0 to 1.")
        require_count("statistics.samples", samples)
        require(0 <= noise_smoothing < 1, "statistics.noise_smoothing must be at least 0 and below 1.")
        self.listen_every = every
        self.quantiles = list(quantiles)
        self.histograms = histograms
        self.activations = activations
        self._parameters = ParameterProbe(by, samples)
        self._outputs = ActivationProbe(by, samples)
        self._noise = NoiseScale(noise_smoothing)

    def on_run_start(self, event: RunStart) -> None:
        if not event.resumed:
            self._noise = NoiseScale(self._noise.smoothing)
        # A hook would change what is compiled, and so the rounding. A divided layer has only parts of outputs.
        if self.activations and (event.run.compiled or not event.run.data_parallel):
            self.activations = False
            log.info("statistics leaves out the activations of a compiled, tensor-parallel or pipelined model.")

    def on_batch_ready(self, event: BatchReady) -> None:
        if self.activations:
            self._outputs.add_hooks(event)

    def on_loss_computed(self, event: LossComputed) -> None:
        self._outputs.remove_hooks()
        self._noise.before_backward(event)

    def on_backward_done(self, event: BackwardDone) -> None:
        self._noise.remove_hooks()

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        self._parameters.before_update(event)
        self._noise.before_update(event)

    def on_step_done(self, event: StepDone) -> None:
        summaries = self._parameters.after_update(event) | self._outputs.summarise(event)
        values = self._values(summaries)
        if (scale := self._noise.after_update(event)) is not None:
            values["stats/noise_scale"] = scale
        event.log(values)

    def _values(self, summaries: Summaries) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for (what, label), summary in summaries.items():
            if what == "direction":
                values[f"stats/update/trust/{label}"] = _ratio(summaries["weight", label].norm, summary.norm)
                continue
            measures: dict[str, Any] = {"norm": summary.norm, "mean": summary.mean, "variance": summary.variance}
            if what == "update":
                measures["to_weight"] = _ratio(summary.norm, summaries["weight", label].norm)
            if (self.quantiles or self.histograms) and (found := summary.distribution(self.quantiles)):
                quantiles, histogram = found
                measures |= {f"q{100 * level:02g}": value for level, value in zip(self.quantiles, quantiles)}
                if self.histograms:
                    measures["histogram"] = histogram
            values |= {f"stats/{what}/{measure}/{label}": value for measure, value in measures.items()}
        return values

    def close(self) -> None:
        """Remove any hooks and copies that a failed step left."""
        self._outputs.remove_hooks()
        self._noise.remove_hooks()
        self._parameters.clear()

    def state_dict(self) -> dict[str, float]:
        return self._noise.state_dict()

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._noise.load_state_dict(state)


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
