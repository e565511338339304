"""Seeding the global random generators by position in the run.

The generators are seeded afresh for each step and each example. So no random state needs saving, and nothing that
happens between steps can disturb training.
"""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic

_LOW_32_BITS = 0xFFFFFFFF  # numpy takes no larger seed


@dataclass(frozen=True, eq=False)
class Generator:
    """One library's global random generator, behind an interface that is the same for every library."""

    seed: Callable[[int], object]
    get: Callable[[], Any]  # returns the state, as a value that can be compared and put in a checkpoint
    put: Callable[[Any], object]  # restores a state that `get` returned
    probe: Callable[[], object]  # quickly returns a value that depends on the state, and may advance the state


def _get_torch_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _set_torch_state(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _seed_numpy(seed: int) -> None:
    # numpy and torch share an algorithm, and would draw the same bits from the same seed. torch uses the low half.
    np.random.seed((seed >> 32) & _LOW_32_BITS)


def _get_numpy_state() -> tuple[Any, ...]:
    algorithm, key, *rest = np.random.get_state()
    return (algorithm, np.asarray(key).tobytes(), *rest)


def _set_numpy_state(state: tuple[Any, ...]) -> None:
    algorithm, key, position, has_gauss, gauss = state
    np.random.set_state((algorithm, np.frombuffer(key, np.uint32), position, has_gauss, gauss))


GENERATORS = (
    Generator(torch.default_generator.manual_seed, _get_torch_state, _set_torch_state, probe=_get_torch_state),
    Generator(_seed_numpy, _get_numpy_state, _set_numpy_state, probe=np.random.random),
    Generator(random.seed, random.getstate, random.setstate, probe=random.random),
)


def random_state() -> list[Any]:
    """Return the state of each of `GENERATORS`."""
    return [generator.get() for generator in GENERATORS]


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    """On exit, put back the global generators of torch (the CPU's and this device's), numpy and Python."""
    numpy_state = np.random.get_state(legacy=False)  # This form also holds algorithms other than the default one.
    python_state = random.getstate()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends on every part, such as `derive_seed(seed, "step", step)`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def reseed(seed: int, generators: Iterable[Generator] = GENERATORS) -> None:
    """Seed the generators on the CPU with a seed from `derive_seed`."""
    for generator in generators:
        generator.seed(seed)


def reseed_with_device(seed: int, device: torch.device) -> None:
    """Seed the generators on the CPU, and that of the device, with a seed from `derive_seed`."""
    reseed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_everything(seed: int) -> None:
    """Seed the generators as a plain script would, so that a model built next gets the same initial weights."""
    torch.manual_seed(seed)
    np.random.seed(seed & _LOW_32_BITS)
    random.seed(seed)


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """On a CPU, use torch's deterministic kernels until exit.

    Without them, threads add up the gradient of an indexing or of a compiled embedding in any order.
    """
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    options: Any = torch.utils.deterministic  # mypy does not see the module's property
    was_filling = options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("warn")  # `use_deterministic_algorithms` would import the compiler.
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")
        options.fill_uninitialized_memory = was_filling
