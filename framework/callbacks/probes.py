"""Measuring one step's gradients, weights, updates and activations, without changing any."""

from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from framework import Event, GradientsUnscaled, StepDone
from framework.callbacks.summaries import Key, Measurements, Summary
from framework.core.catalog import ParameterInfo
from framework.core.seeds import derive_seed
from framework.core.tensors import local_tensor, map_tensors

Summaries = dict[tuple[str, str], Summary]  # by what was measured, and its layer or group
Pooling = Literal["layer", "group"]


def _new_measurements(event: Event, samples: int) -> Measurements:
    return Measurements(samples, derive_seed(event.step, event.rank), event.run.world.device)


def _label(entry: ParameterInfo, by: Pooling) -> str:
    if by == "group":
        return entry.group or "frozen"
    return entry.layer or entry.name


class ParameterProbe:
    """Measures each `gradient` before clipping, `weight` before the update, `update`, and `direction`.

    The direction is the update over its learning rate.

    Args:
        by: Whether to pool the parameters of a layer, or of a parameter group.
        samples: How many numbers of each tensor to keep for quantiles.
    """

    def __init__(self, by: Pooling, samples: int):
        self.by = by
        self.samples = samples
        self.clear()

    def clear(self) -> None:
        """Forget the step that was being measured."""
        self._measurements: Measurements | None = None
        self._weights_before: dict[ParameterInfo, Tensor] = {}
        self._has_gradient: set[ParameterInfo] = set()

    def before_update(self, event: GradientsUnscaled) -> None:
        """Copy the weights, and measure the gradients. Of a step function's, a parameter's first is measured."""
        if self._measurements is None:
            self._measurements = _new_measurements(event, self.samples)
            owned = event.run.owned_parameters()
            self._weights_before = {entry: local_tensor(entry.parameter).detach().clone() for entry in owned}
        for entry in self._weights_before:
            if (gradient := entry.parameter.grad) is not None and entry not in self._has_gradient:
                self._has_gradient.add(entry)
                self._measurements.add(
                    self._key("gradient", entry), local_tensor(gradient), divisor=event.divisor(entry.name)
                )

    def after_update(self, event: StepDone) -> Summaries:
        """Measure the update, and on rank 0 return all of the step's summaries. This is collective."""
        measurements = self._measurements
        assert measurements is not None
        rates = event.run.learning_rates
        for entry, before in self._weights_before.items():
            measurements.add(self._key("weight", entry), before)
            if event.applied:
                measurements.add(self._key("update", entry), local_tensor(entry.parameter), minus=before)
                if rate := rates[str(entry.group)]:
                    measurements.add_again(self._key("direction", entry), rate)
        self.clear()
        return measurements.summarise(event.run.world)

    def _key(self, what: str, entry: ParameterInfo) -> Key:
        return Key(what, _label(entry, self.by), entry.depth)


class ActivationProbe:
    """Measures the first floating-point output of each layer that has parameters.

    Args:
        by: Whether to keep each layer apart, or to pool those of a parameter group.
        samples: How many numbers of each tensor to keep for quantiles.
    """

    def __init__(self, by: Pooling, samples: int):
        self.by = by
        self.samples = samples
        self._measurements: Measurements | None = None
        self._hooks: list[RemovableHandle] = []

    def add_hooks(self, event: Event) -> None:
        """Call this before a microbatch goes through the model."""
        self.remove_hooks()
        if self._measurements is None or event.microbatch == 0:  # The step may be a second attempt.
            self._measurements = _new_measurements(event, self.samples)
        for depth, (path, module) in enumerate(event.model.named_modules()):
            name, _ = next(module.named_parameters(path, recurse=False), (None, None))
            if name is None:
                continue
            # The catalog knows a tied parameter only by the first of its layers, so the path is the better label.
            label = path if path and self.by == "layer" else _label(event.catalog[name], self.by)
            hook = partial(_measure_output, self._measurements, Key("activation", label, depth))
            self._hooks.append(module.register_forward_hook(hook))

    def remove_hooks(self) -> None:
        """Call this before the backward pass, in which checkpointed layers run again."""
        while self._hooks:
            self._hooks.pop().remove()

    def summarise(self, event: StepDone) -> Summaries:
        """End the step, and on rank 0 return its summaries. This is collective."""
        measurements = self._measurements or _new_measurements(event, self.samples)
        self._measurements = None
        return measurements.summarise(event.run.world)


def _measure_output(measurements: Measurements, key: Key, module: nn.Module, inputs: Any, outputs: Any) -> None:
    found: list[Any] = []
    map_tensors(outputs, found.append)
    output = next((each for each in found if isinstance(each, Tensor) and each.is_floating_point()), None)
    if output is not None:
        measurements.add(key, output)
