"""An exponential moving average of the weights."""

import torch
from torch import Tensor

from framework import Callback, RunStart, StepDone
from framework.compat.pytorch import foreach_lerp_
from framework.core.errors import require, require_count
from framework.core.tensors import local_tensor


class EMA(Callback):
    """Keeps a moving average of the parameters, which evaluation and export use. Buffers are not averaged.

    Args:
        decay: The share of the average that one step keeps, whatever `every` is.
        warmup: Whether the decay after n updates is at most (1 + n) / (10 + n), so that the first weights fade quickly.
        every: The steps between two updates of the average.
    """

    averages_weights = True

    def __init__(self, decay: float = 0.999, warmup: bool = True, every: int = 1):
        require(0 <= decay < 1, f"ema.decay must be at least 0 and below 1, not {decay!r}.")
        require_count("ema.every", every)
        self.decay = decay
        self.warmup = warmup
        self.listen_every = every
        self._averages: dict[str, Tensor] = {}

    def on_run_start(self, event: RunStart) -> None:
        if not event.resumed:
            self._averages = {}

    @torch.no_grad()
    def on_step_done(self, event: StepDone) -> None:
        if not event.applied:
            return
        catalog = event.catalog
        decay = min(self.decay, (1 + event.updates) / (10 + event.updates)) if self.warmup else self.decay
        if self._averages:
            averages = [local_tensor(average) for average in self._averages.values()]
            weights = [
                local_tensor(catalog[name].parameter).to(average.dtype) for name, average in self._averages.items()
            ]
            foreach_lerp_(averages, weights, 1 - decay**self.listen_every)
        for entry in catalog:  # A parameter's average begins when it first trains.
            if entry.group and entry.held and entry.name not in self._averages:
                dtype = torch.promote_types(entry.parameter.dtype, torch.float32)  # Small steps vanish in 16 bits.
                self._averages[entry.name] = entry.parameter.detach().to(dtype, copy=True)

    def parameter_state(self) -> dict[str, Tensor]:
        """The averages by parameter name."""
        return self._averages

    def load_parameter_state(self, state: dict[str, Tensor]) -> None:
        """Take the averages of a checkpoint."""
        self._averages = state
