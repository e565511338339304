"""The order of an indexed dataset: a function of seed, epoch and position, in constant memory."""

import math

import numpy as np

from framework.core.seeds import derive

_SORTED_UP_TO = 2**14
_ROUNDS = 8


def _scramble(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64's output function. A library's generator could change between versions; this cannot."""
    bits = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(2)).astype(np.int64)


def permute(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """What a shuffle of `range(length)` holds at these positions."""
    if length <= _SORTED_UP_TO:
        return np.argsort(_scramble(np.arange(length), seed), kind="stable")[positions]
    # A Feistel network permutes a square a little larger than the dataset. Whatever lands outside goes again.
    side = math.isqrt(length - 1) + 1
    indices, outside = positions.copy(), np.arange(len(positions))
    while len(outside):
        left, right = np.divmod(indices[outside], side)
        for turn in range(_ROUNDS):
            left, right = right, (left + _scramble(right, derive(seed, turn))) % side
        indices[outside] = left * side + right
        outside = outside[indices[outside] >= length]
    return indices
