"""The jobs that a command line sweeps over, and the names of their folders."""

import copy
import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from framework.config.loader import ConfigLoader
from framework.config.overrides import parse
from framework.core.errors import require, require_choice

MOST_JOBS = 10_000
_LONGEST_NAME = 100


def expand(lines: Sequence[str], paired: Sequence[str], loader: ConfigLoader) -> list[list[str]]:
    """Every combination of the swept values. The `paired` keys move together instead."""
    axes: dict[str, list[str]] = {}
    for override in map(parse, lines):
        key = override.get_key_element()
        if not override.is_sweep_override():
            axes[key] = [str(override.input_line)]
            continue
        require(
            override.is_discrete_sweep(),
            f"{override.input_line} needs hydra/sweeper=optuna. For random search, sweep trial=range(N) and "
            f"set {key}='${{uniform:LOW,HIGH}}'.",
        )
        override = copy.copy(override)
        override.config_loader = loader  # for glob()
        axes[key] = [f"{key}={value}" for value in itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)]
        require(axes[key], f"{override.input_line} has no values.")
    together = []
    for name in paired:
        require_choice("The key in sweep.paired", name, [key.lstrip("+") for key in axes])
        together.append(axes.pop(next(key for key in axes if key.lstrip("+") == name)))
    counts = [len(values) for values in together]
    require(len(set(counts)) < 2, f"The keys in sweep.paired must have equally many values, not {counts}.")
    moves = [[(line,) for line in values] for values in axes.values()] + ([list(zip(*together))] if together else [])
    require(math.prod(map(len, moves)) <= MOST_JOBS, f"A sweep can have at most {MOST_JOBS:,} jobs, and this has more.")
    return [[line for move in combination for line in move] for combination in itertools.product(*moves)]


def folder_name(swept: Mapping[str, Any], taken: set[str], identity: str) -> str:
    """Readable where the values allow, and always safe to type. `taken` holds names in lower case."""
    wanted = "_".join(f"{key}-{value}" for key, value in swept.items()) or "run"
    name = re.sub(r"[^\w.+-]+", "-", wanted, flags=re.ASCII).strip(".+-")[:_LONGEST_NAME]
    if name != wanted or name.lower() in taken:
        name = f"{name}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    return name
