"""Measuring one step's gradients, weights, updates and activations over all ranks, without changing any."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from framework import Event, GradientsUnscaled, Histogram, StepDone
from framework.core.catalog import ParameterInfo
from framework.core.seeds import derive_seed
from framework.core.tensors import local_tensor, map_tensors
from framework.distributed.world import World

_CHUNK = 2**22  # elements that are widened to float64 at a time
_BINS = 32

Pooling = Literal["layer", "group"]


class Key(NamedTuple):
    """What a tensor is, such as `gradient`, the layer or group that it is pooled under, and its place in the model."""

    what: str
    label: str
    depth: int


@dataclass
class Moments:
    """What is kept of one chunk of a tensor."""

    count: int
    mean: float
    scatter: float  # the sum of squared distances from the mean
    sample: np.ndarray


class Summary:
    """The mean, variance and norm of the numbers in several chunks together."""

    def __init__(self, chunks: Sequence[Moments]):
        self._chunks = chunks
        count = sum(chunk.count for chunk in chunks)
        self.mean = sum(chunk.count * chunk.mean for chunk in chunks) / count
        offsets = [chunk.mean - self.mean for chunk in chunks]
        scatter = sum(chunk.scatter + chunk.count * offset * offset for chunk, offset in zip(chunks, offsets))
        self.variance = scatter / count
        self.norm = math.sqrt(count * (self.variance + self.mean * self.mean))

    def distribution(self, levels: Sequence[float]) -> tuple[list[float], Histogram] | None:
        """The quantiles at these levels and a histogram, from the samples. None if some number is not finite."""
        if not math.isfinite(self.norm):
            return None
        values = np.concatenate([chunk.sample for chunk in self._chunks])
        sizes = [len(chunk.sample) for chunk in self._chunks]
        weights = np.repeat([chunk.count / size for chunk, size in zip(self._chunks, sizes)], sizes)
        order = values.argsort()
        values = values[order]
        weight_below = np.append(0, weights[order].cumsum())
        quantiles = values[weight_below[1:].searchsorted(np.multiply(levels, weight_below[-1]))]
        edges = np.linspace(values[0], values[-1], _BINS + 1)
        counts = np.diff(weight_below[[*values.searchsorted(edges[:-1]), -1]])
        return quantiles.tolist(), Histogram(edges.tolist(), counts.tolist())


Summaries = dict[tuple[str, str], Summary]  # by what was measured, and its layer or group


@dataclass(frozen=True)
class _ChunkOnDevice:
    key: Key
    count: int
    numbers: Tensor  # the mean, the scatter, and then the sample
    divisor: float  # what the chunk's values are still to be divided by


class Measurements:
    """Measures this rank's parts of many tensors: exact float64 moments, and `samples` numbers for quantiles.

    Nothing is read from the device before `summarise`.
    """

    def __init__(self, samples: int, seed: int, device: torch.device):
        generator = torch.Generator().manual_seed(seed)  # It is private, so training's random state is left alone.
        self._sample_at = torch.rand(samples, generator=generator, dtype=torch.float64).to(device)
        self._chunks: list[_ChunkOnDevice] = []
        self._latest = 0  # where the chunks of the latest tensor begin

    @torch.no_grad()
    def add(self, key: Key, tensor: Tensor, *, minus: Tensor | None = None, divisor: float = 1) -> None:
        """Measure `(tensor - minus) / divisor`."""
        flat = _flat(tensor)
        subtracted = None if minus is None else _flat(minus)
        self._latest = len(self._chunks)
        for start in range(0, len(flat), _CHUNK):
            values = flat[start : start + _CHUNK].to(torch.float64, copy=True)
            if subtracted is not None:
                values -= subtracted[start : start + _CHUNK]
            count = len(values)
            sample = values.clone() if count <= len(self._sample_at) else values[(self._sample_at * count).long()]
            mean = values.mean()
            values -= mean
            numbers = torch.cat([torch.stack([mean, values.dot(values)]), sample])
            self._chunks.append(_ChunkOnDevice(key, count, numbers, divisor))

    def add_again(self, key: Key, divisor: float) -> None:
        """Measure the latest tensor with another divisor, without another pass over it."""
        self._chunks += [replace(chunk, key=key, divisor=divisor) for chunk in self._chunks[self._latest :]]

    def summarise(self, world: World) -> Summaries:
        """On rank 0, a summary for each kind and label, over all ranks and in the model's order. This is collective."""
        by_key: dict[Key, list[Moments]] = {}
        for theirs in world.gather_object(self._read()):
            for key, moments in theirs:
                by_key.setdefault(key, []).append(moments)
        pooled: dict[tuple[str, str], list[Moments]] = {}
        for key in sorted(by_key, key=lambda key: key.depth):
            pooled.setdefault((key.what, key.label), []).extend(by_key[key])
        return {name: Summary(chunks) for name, chunks in pooled.items()}

    def _read(self) -> list[tuple[Key, Moments]]:
        if not self._chunks:
            return []
        tensors = [chunk.numbers for chunk in self._chunks]
        read = []
        for chunk, numbers in zip(self._chunks, torch.cat(tensors).cpu().split([len(each) for each in tensors])):
            scaled = (numbers / chunk.divisor).numpy()
            scatter = float(scaled[1]) / (chunk.divisor or math.nan)  # It is a square, so it is divided twice.
            read.append((chunk.key, Moments(chunk.count, float(scaled[0]), scatter, scaled[2:])))
        return read


def _flat(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1)


def _new_measurements(event: Event, samples: int) -> Measurements:
    return Measurements(samples, derive_seed(event.step, event.rank), event.run.world.device)


def _label(entry: ParameterInfo, by: Pooling) -> str:
    if by == "group":
        return entry.group or "frozen"
    return entry.layer or entry.name


class ParameterProbe:
    """Measures each `gradient` before clipping, `weight` before the update, `update`, and `direction`.

    The direction is the update over its learning rate. The parameters are pooled `by` layer or by parameter group.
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
                divisor = event.divisor(entry.name)
                self._measurements.add(self._key("gradient", entry), local_tensor(gradient), divisor=divisor)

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
    """Measures the first floating-point output of each layer that has parameters, `by` layer or by parameter group."""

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
