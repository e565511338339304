"""Exact float64 moments and sampled quantiles of tensors whose parts lie on several ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework import Histogram
from framework.distributed.world import World

_CHUNK = 2**22  # elements that are widened to float64 at a time
_BINS = 32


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


@dataclass(frozen=True)
class _ChunkOnDevice:
    key: Key
    count: int
    numbers: Tensor  # the mean, the scatter, and then the sample
    divisor: float  # what the chunk's values are still to be divided by


class Measurements:
    """Measures this rank's parts of many tensors. Nothing is read from the device before `summarise`."""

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

    def summarise(self, world: World) -> dict[tuple[str, str], Summary]:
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
