"""Resolvers for random search. A draw depends on `sweep.seed`, `trial` and its own key, and nothing else."""

import math
import random
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from framework.core.errors import require


def _fraction(node: Any, root: Any) -> float:
    # Of Python's generator, only random() is promised to stay the same between versions.
    return random.Random(f"{root.sweep.seed}/{root.trial}/{node._get_full_key(None)}").random()


def _require_range(low: Any, high: Any) -> None:
    numbers = isinstance(low, int | float) and isinstance(high, int | float)
    require(numbers and low <= high, f"a sampler takes its lowest and then its highest value, not {low} and {high}")


def uniform(low: float, high: float, *, _node_: Any, _root_: Any) -> float:
    _require_range(low, high)
    return low + (high - low) * _fraction(_node_, _root_)


def log_uniform(low: float, high: float, *, _node_: Any, _root_: Any) -> float:
    _require_range(low, high)
    require(low > 0, "log_uniform needs values above 0")
    return low * (high / low) ** _fraction(_node_, _root_)


def stepped(low: float, high: float, step: float = 1, *, _node_: Any, _root_: Any) -> float:
    """One of low, low + step, ... up to and including high."""
    _require_range(low, high)
    require(step > 0, "stepped needs a step above 0")
    first, last, gap = (Fraction(str(each)) for each in (low, high, step))
    value = first + gap * math.floor(((last - first) // gap + 1) * _fraction(_node_, _root_))
    return int(value) if isinstance(low, int) and isinstance(step, int) else float(value)


def choice(*options: Any, _node_: Any, _root_: Any) -> Any:
    require(options, "choice needs at least one option")
    return options[math.floor(len(options) * _fraction(_node_, _root_))]


SAMPLERS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (uniform, log_uniform, stepped, choice)}
