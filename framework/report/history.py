"""A run's logged metrics as curves, and thinning a curve without losing its spikes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

from framework.core.errors import DamagedFileError
from framework.rundir.directory import RunDir

# A point is a step and its value, or None if that was not finite. There can be millions, so they are plain tuples.
Curve = list[tuple[int, float | None]]
T = TypeVar("T")

_step_of = itemgetter(0)
_value_of = itemgetter(1)


def is_finite(value: object) -> bool:
    """Whether a value from a file is a finite number."""
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


class History:
    """The curve of each metric that the run in a directory has logged.

    If its log is damaged, `curves` has the rows before the damage, and `damage` says what is wrong.
    """

    def __init__(self, directory: Path):
        self.curves: dict[str, Curve] = defaultdict(list)
        self.damage: str | None = None
        try:
            for row in RunDir(directory).metrics.rows():
                step = row.pop("step")
                for name, value in row.items():
                    self.curves[name].append((step, value if is_finite(value) else None))
        except (DamagedFileError, OSError) as error:
            self.damage = str(error)


def chunks(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """Cut the items into at most `most` consecutive chunks of equal length, of which the last may be shorter."""
    size = math.ceil(len(items) / most)
    return [items[start : start + size] for start in range(0, len(items), size)]


def thin(curve: Curve, most: int) -> Curve:
    """Keep about `most` points: both ends, and of each chunk the lowest, the highest, and a gap if it has one."""
    if len(curve) <= most:
        return curve
    kept = {curve[0], curve[-1]}
    for chunk in chunks(curve, most // 2):
        if finite := [point for point in chunk if _value_of(point) is not None]:
            kept |= {min(finite, key=_value_of), max(finite, key=_value_of)}
        if len(finite) < len(chunk):
            kept.add(next(point for point in chunk if _value_of(point) is None))
    return sorted(kept, key=_step_of)
