"""An exponential moving average of the weights."""

import torch
from torch import Tensor

from framework.core.errors import require, require_count
from framework.core.events import RunStart, StepDone
from framework.core.tensors import local


class EMA:
    """Evaluation and the exported weights use the average. Buffers are not averaged.

    With `warmup`, the decay after n updates is at most (1 + n) / (10 + n), so that the first weights fade
    quickly. `decay` is per step, whatever `every` is.
    """

    averages_weights = True

    def __init__(self, decay: float = 0.999, warmup: bool = True, every: int = 1):
        require(0 <= decay < 1, f"ema.decay must be at least 0 and below 1, not {decay!r}.")
        require_count("ema.every", every)
        self.decay, self.warmup, self.listen_every = decay, warmup, every
        self._averages: dict[str, Tensor] = {}

    def on_run_start(self, event: RunStart) -> None:
        if not event.step:
            self._averages = {}

    @torch.no_grad()
    def on_step_done(self, event: StepDone) -> None:
        if not event.applied:
            return
        decay = min(self.decay, (1 + event.updates) / (10 + event.updates)) if self.warmup else self.decay
        averages = [local(average) for average in self._averages.values()]
        if averages:
            weights = [
                local(event.catalog[name].parameter).to(like.dtype) for name, like in zip(self._averages, averages)
            ]
            torch._foreach_lerp_(averages, weights, 1 - decay**self.listen_every)
        for entry in event.catalog:  # a parameter's average begins when it first trains
            if entry.group and entry.held and entry.name not in self._averages:
                dtype = torch.promote_types(entry.parameter.dtype, torch.float32)  # small steps vanish in 16 bits
                self._averages[entry.name] = entry.parameter.detach().to(dtype, copy=True)

    def parameter_state(self) -> dict[str, Tensor]:
        return self._averages

    def load_parameter_state(self, state: dict[str, Tensor]) -> None:
        self._averages = state
