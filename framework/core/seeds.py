"""Randomness as a function of position.

The global generators are seeded afresh for each step and each example. So no random state needs
saving, and nothing that happens between steps can disturb training.
"""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_LOW = 0xFFFFFFFF


@dataclass(frozen=True, eq=False)
class Generator:
    seed: Callable[[int], Any]
    get: Callable[[], Any]  # a value that can be compared and stored
    put: Callable[[Any], Any]
    probe: Callable[[], Any]  # a value that is quick to get and shows the state, which it may advance


def _torch_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _numpy_state() -> tuple[Any, ...]:
    kind, key, *rest = np.random.get_state()
    return (kind, np.asarray(key).tobytes(), *rest)


def _set_numpy_state(state: Any) -> None:
    kind, key, position, has_gauss, gauss = state
    np.random.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))


GENERATORS = (
    Generator(
        torch.default_generator.manual_seed,
        _torch_state,
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        _torch_state,
    ),
    Generator(
        # numpy and torch share an algorithm, and would draw the same bits from the same seed.
        lambda seed: np.random.seed((seed >> 32) & _LOW),
        _numpy_state,
        _set_numpy_state,
        np.random.random,
    ),
    Generator(random.seed, random.getstate, random.setstate, random.random),
)


def random_state() -> list[Any]:
    return [generator.get() for generator in GENERATORS]


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def reseed(seed: int, generators: Iterable[Generator] = GENERATORS) -> None:
    for generator in generators:
        generator.seed(seed)


def reseed_with_device(seed: int, device: torch.device) -> None:
    reseed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """On a CPU, threads would add up the gradient of an indexing or a compiled embedding in any order."""
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    filling = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports the compiler
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        torch._C._set_deterministic_fill_uninitialized_memory(filling)


def seed_everything(seed: int) -> None:
    """A model built after this has the weights that it has in a script that calls `torch.manual_seed`."""
    torch.manual_seed(seed)
    np.random.seed(seed & _LOW)
    random.seed(seed)
