"""Numbers that show what each layer is doing."""

import logging
import math
from collections.abc import Sequence
from typing import Any, Literal

from framework.callbacks.noise import NoiseScale
from framework.callbacks.probes import ActivationProbe, ParameterProbe, Summaries, data_parallel
from framework.core.errors import require, require_choice, require_count
from framework.core.events import BackwardDone, BatchReady, GradientsUnscaled, LossComputed, RunStart, StepDone

log = logging.getLogger(__name__)


class Statistics:
    """Logs `stats/WHAT/MEASURE/LAYER` for gradients, weights, updates and activations, and `stats/noise_scale`.

    Norms, means and variances are exact. Quantiles and histograms come from `samples` numbers of each tensor.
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
        self.listen_every, self.quantiles, self.histograms = every, list(quantiles), histograms
        self.activations = activations
        self._parameters, self._outputs = ParameterProbe(by, samples), ActivationProbe(by, samples)
        self._noise = NoiseScale(noise_smoothing)

    def on_run_start(self, event: RunStart) -> None:
        if not event.step:
            self._noise = NoiseScale(self._noise.smoothing)
        # A hook would change what is compiled, and so the rounding. A divided layer has only parts of outputs.
        compiled = event.run.settings.compile or any(
            hasattr(module, "_orig_mod") or module._compiled_call_impl for module in event.model.modules()
        )
        if self.activations and (compiled or not data_parallel(event.run)):
            self.activations = False
            log.info("statistics leaves out the activations of a compiled, tensor-parallel or pipelined model.")

    def on_batch_ready(self, event: BatchReady) -> None:
        if self.activations:
            self._outputs.start(event)

    def on_loss_computed(self, event: LossComputed) -> None:
        self._outputs.stop()
        self._noise.before_backward(event)

    def on_backward_done(self, event: BackwardDone) -> None:
        self._noise.unhook()

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        self._parameters.before_update(event)
        self._noise.before_update(event)

    def on_step_done(self, event: StepDone) -> None:
        summaries = self._parameters.after_update(event) | self._outputs.finish(event)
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
                measures |= {f"q{100 * level:02g}": value for level, value in zip(self.quantiles, found[0])}
                if self.histograms:
                    measures["histogram"] = found[1]
            values |= {f"stats/{what}/{measure}/{label}": value for measure, value in measures.items()}
        return values

    def close(self) -> None:
        self._outputs.stop()
        self._noise.unhook()
        self._parameters.clear()

    def state_dict(self) -> dict[str, float]:
        return self._noise.state_dict()

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._noise.load_state_dict(state)


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.nan
