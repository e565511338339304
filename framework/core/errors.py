"""The failures that the framework explains in its own words, and the exit statuses."""

import difflib
import re
from collections.abc import Iterable

EXIT_STATUS = {"completed": 0, "stopped": 0, "failed": 1, "refused": 2, "interrupted": 75}


class RunError(Exception):
    """The run cannot go on. The message says why, so no traceback is shown."""


class ConfigError(RunError, ValueError):
    """The settings are wrong, and nothing was trained."""


class DamagedFileError(RunError):
    """A stored file is not what was written."""


class PeerError(RunError):
    """Another rank failed, and reports the cause itself."""


# What to do here about errors of torch's that are met often, by a pattern in their text.
_ADVICE = {
    r"more than 1 value per channel": "BatchNorm got a microbatch of one example. Set data.drop_last=true, and give "
    "each rank and microbatch at least two.",
    r"through the graph a second time": "A task returns its loss, and does not call backward().",
    r"Double and Float|Float but found Double|Double but (found|expected) Float|[Tt]ype \(double\)": "numpy arrays "
    "and Python floats become float64. Return float32 from the dataset, or set precision=fp64.",
    r"Target -?\d+ is out of bounds": "Classes are numbered from 0, and the model needs an output for each.",
    r"target dtype to be Long|multi-target not supported": "A class target is one int, or int64 tensor of no shape.",
    r"Expected target size": "torch's losses take classes along dimension 1: (batch, classes, length).",
    r"CUDA out of memory": "accumulation=auto divides the batch until it fits, and gives the same update.",
}


def describe(error: BaseException) -> str:
    if isinstance(error, RunError):
        return str(error)
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, str(error))]
    cause = f"{type(error).__name__}: {error}"
    return f"{cause.rstrip('. ')}. {advice[0]}" if advice else cause


def nearest(word: object, known: Iterable[object]) -> str:
    """A sentence that points from a wrong name to the real one, or lists the real ones."""
    names = sorted(map(str, known))
    if close := difflib.get_close_matches(str(word), names, n=1):
        return f"Did you mean {close[0]}?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:24])}{' and more' * (len(names) > 24)}."


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def require_choice(key: str, value: object, choices: Iterable[object]) -> None:
    known = list(choices)
    if value not in known:
        raise ConfigError(f"{key} cannot be {value!r}. {nearest(value, known)}")


def require_callable(key: str, value: object) -> None:
    hint = f" In a config, write {{_target_: {value}}}." * isinstance(value, str)
    require(callable(value), f"{key} must be a function or a callable object, not {value!r:.60}.{hint}")


def require_count(key: str, value: object, least: int = 1) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool) and value >= least
    require(whole, f"{key} must be a whole number of at least {least}, not {value!r}.")


def require_positive(key: str, value: object) -> None:
    require(isinstance(value, int | float) and value > 0, f"{key} must be above 0, not {value!r}.")
