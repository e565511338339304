"""Exact float64 moments and sampled quantiles of tensors whose parts lie on several ranks."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core.loss import Histogram
from framework.distributed.world import World

_CHUNK = 2**22  # elements that are widened to float64 at a time
_BINS = 32


@dataclass
class Piece:
    count: int
    mean: float
    scatter: float  # the sum of squared distances from the mean
    sample: np.ndarray


class Summary:
    """Of all the pieces' numbers together."""

    def __init__(self, pieces: Sequence[Piece]):
        self.pieces = pieces
        count = sum(piece.count for piece in pieces)
        self.mean = sum(piece.count * piece.mean for piece in pieces) / count
        offsets = [piece.mean - self.mean for piece in pieces]
        self.variance = (
            sum(each.scatter + each.count * offset * offset for each, offset in zip(pieces, offsets)) / count
        )
        self.norm = math.sqrt(count * (self.variance + self.mean * self.mean))

    def distribution(self, levels: Sequence[float]) -> tuple[list[float], Histogram] | None:
        """Quantiles and a histogram, from the samples. None if some number is not finite."""
        if not math.isfinite(self.norm):
            return None
        values = np.concatenate([piece.sample for piece in self.pieces])
        sizes = [len(piece.sample) for piece in self.pieces]
        weights = np.repeat([piece.count / size for piece, size in zip(self.pieces, sizes)], sizes)
        order = values.argsort()
        values, below = values[order], np.append(0, weights[order].cumsum())
        quantiles = values[below[1:].searchsorted(np.multiply(levels, below[-1]))]
        edges = np.linspace(values[0], values[-1], _BINS + 1)
        counts = np.diff(below[[*values.searchsorted(edges[:-1]), -1]])
        return quantiles.tolist(), Histogram(edges.tolist(), counts.tolist())


class Pieces:
    """This rank's parts of many tensors. Nothing is read from the device before `collect`."""

    def __init__(self, samples: int, seed: int, device: torch.device):
        # A private generator, so that training's random state is left alone.
        generator = torch.Generator().manual_seed(seed)
        self._places = torch.rand(samples, generator=generator, dtype=torch.float64).to(device)
        self._held: list[tuple[Hashable, int, Tensor, float]] = []  # key, count, numbers and their divisor
        self._latest = 0  # where the pieces of the latest tensor begin

    @torch.no_grad()
    def add(self, key: Hashable, tensor: Tensor, *, minus: Tensor | None = None, divisor: float = 1) -> None:
        flat, other = _flat(tensor), None if minus is None else _flat(minus)
        self._latest = len(self._held)
        for start in range(0, len(flat), _CHUNK):
            values = flat[start : start + _CHUNK].to(torch.float64, copy=True)
            if other is not None:
                values -= other[start : start + _CHUNK]
            count = len(values)
            sample = values.clone() if count <= len(self._places) else values[(self._places * count).long()]
            mean = values.mean()
            values -= mean
            self._held.append((key, count, torch.cat([torch.stack([mean, values.dot(values)]), sample]), divisor))

    def add_again(self, key: Hashable, divisor: float) -> None:
        """The latest tensor with another divisor, without another pass over it."""
        self._held += [(key, count, numbers, divisor) for _, count, numbers, _ in self._held[self._latest :]]

    def collect(self, world: World) -> dict[Any, list[Piece]]:
        """Every rank's pieces by key on the leader, and nothing elsewhere. All ranks must call this together."""
        tensors = [numbers for _, _, numbers, _ in self._held]
        rows = torch.cat(tensors).cpu().split([len(each) for each in tensors]) if tensors else []
        mine = []
        for (key, count, _, divisor), row in zip(self._held, rows):
            scaled = (row / divisor).numpy()
            mine.append((key, Piece(count, float(scaled[0]), float(scaled[1]) / (divisor or math.nan), scaled[2:])))
        found: dict[Any, list[Piece]] = {}
        for theirs in world.gather_object(mine):
            for key, piece in theirs:
                found.setdefault(key, []).append(piece)
        return found


def _flat(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1)
