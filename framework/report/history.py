"""A run's metrics.jsonl as curves, and thinning them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from framework.core.errors import DamagedFileError
from framework.core.files import read_lines

Point = tuple[int, float | None]  # None where the value was not finite
Item = TypeVar("Item")


def is_finite(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


class History:
    """Of a damaged file, the rows before the damage."""

    def __init__(self, directory: Path):
        self.curves: dict[str, list[Point]] = defaultdict(list)
        self.damage: str | None = None
        path = directory / "metrics.jsonl"
        try:
            for number, (_, row) in enumerate(read_lines(path), 1):
                if not isinstance(row, dict) or not isinstance(step := row.pop("step", None), int):
                    raise DamagedFileError(f"{path}, line {number}, has no step.")
                for name, value in row.items():
                    self.curves[name].append((step, value if is_finite(value) else None))
        except (DamagedFileError, OSError, RecursionError) as error:
            self.damage = str(error)


def stretches(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    size = math.ceil(len(items) / most)
    return [items[start : start + size] for start in range(0, len(items), size)]


def thin(curve: list[Point], most: int) -> list[Point]:
    """About `most` points: both ends, and from each stretch the lowest, the highest, and a gap if it has one."""
    if len(curve) <= most:
        return curve
    kept = {curve[0], curve[-1]}
    for stretch in stretches(curve, most // 2):
        if finite := [point for point in stretch if point[1] is not None]:
            kept |= {min(finite, key=itemgetter(1)), max(finite, key=itemgetter(1))}
        if len(finite) < len(stretch):
            kept.add(next(point for point in stretch if point[1] is None))
    return sorted(kept, key=itemgetter(0))
