"""Garbage collection, at the same steps on all ranks."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from framework.core.errors import require_count


class _Frozen:
    for_good = False


def freeze_for_good() -> None:
    """No later collection will search the objects that exist now, nor copy the pages that children share."""
    gc.freeze()
    _Frozen.for_good = True


@dataclass
class AutoGC:
    """Leave collection to Python."""

    @contextmanager
    def training(self) -> Iterator[None]:
        yield

    def after_step(self, step: int) -> None:
        pass


@dataclass
class ManualGC:
    """Collect young objects every `every` steps and all every `full_every`, so no rank waits for another."""

    every: int = 10
    full_every: int = 1000

    def __post_init__(self) -> None:
        require_count("gc.every", self.every)
        require_count("gc.full_every", self.full_every)

    @contextmanager
    def training(self) -> Iterator[None]:
        was_frozen = _Frozen.for_good or gc.get_freeze_count() > 0  # counting them takes a while
        gc.freeze()  # a full pass then skips the million objects that importing torch made
        try:
            with collector(enabled=False):
                yield
        finally:
            if not was_frozen:
                gc.unfreeze()

    def after_step(self, step: int) -> None:
        if step % self.full_every == 0:
            gc.collect()
        elif step % self.every == 0:
            gc.collect(1)


@contextmanager
def collector(*, enabled: bool) -> Iterator[None]:
    was_enabled = gc.isenabled()
    (gc.enable if enabled else gc.disable)()
    try:
        yield
    finally:
        (gc.enable if was_enabled else gc.disable)()
