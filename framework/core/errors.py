"""The failures that the framework explains in its own words, and the checks of settings that raise them."""

import difflib
import re
from collections.abc import Iterable, Sequence

# The command line's exit status for each way in which a run ends. 75 is EX_TEMPFAIL, which means "try again".
EXIT_STATUS = {"completed": 0, "stopped": 0, "failed": 1, "refused": 2, "interrupted": 75}

_MOST_CHOICES = 24  # that a message lists


class RunError(Exception):
    """The run cannot go on, for a reason that the message explains in full, such as a full disk or a bad batch.

    The command line prints the message without a traceback, and exits with status 1. An exception from your own
    code is not turned into this one. Raise it yourself to end a run with a plain message.
    """


class ConfigError(RunError, ValueError):
    """A setting or an argument is wrong. The message names it, and says what to do.

    The command line prints the message without a traceback, and exits with status 2. Raise it from a model's or a
    dataset's constructor to refuse a value in the same way.
    """


class DamagedFileError(RunError):
    """A stored file is missing, or does not hold what was written to it."""


class PeerError(RunError):
    """Another rank failed, and reports the cause itself."""


# What to do here about torch's most common errors, by a pattern in their text.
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


def describe_error(error: BaseException) -> str:
    """Return the reason to give for a failure. A common error of torch's is followed by advice."""
    if isinstance(error, RunError):
        return str(error)
    cause = f"{type(error).__name__}: {error}"
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, str(error)):
            return f"{cause.rstrip('. ')}. {advice}"
    return cause


def suggest(word: object, known: Iterable[object]) -> str:
    """Return a sentence that suggests the known name closest to a wrong one, or else lists the known names."""
    names = sorted(map(str, known))
    if close := difflib.get_close_matches(str(word), names, n=1):
        return f"Did you mean {close[0]}?"
    if not names:
        return "There are none."
    more = " and more" if len(names) > _MOST_CHOICES else ""
    return f"Choose from: {', '.join(names[:_MOST_CHOICES])}{more}."


def list_some(names: Sequence[str], most: int = 8) -> str:
    """Return the first few names for a message, and how many more there are."""
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def require(condition: object, message: str) -> None:
    """Raise a `ConfigError` with the message unless the condition is true."""
    if not condition:
        raise ConfigError(message)


def require_choice(key: str, value: object, choices: Iterable[object]) -> None:
    """Refuse the setting `key` unless its value is one of the choices."""
    known = list(choices)
    if value not in known:
        raise ConfigError(f"{key} cannot be {value!r}. {suggest(value, known)}")


def require_callable(key: str, value: object) -> None:
    """Refuse the setting `key` unless its value can be called."""
    if not callable(value):
        hint = f" In a config, write {{_target_: {value}}}." if isinstance(value, str) else ""
        raise ConfigError(f"{key} must be a function or a callable object, not {value!r:.60}.{hint}")


def require_count(key: str, value: object, least: int = 1) -> None:
    """Refuse the setting `key` unless its value is an int of at least `least`."""
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= least
    require(is_count, f"{key} must be a whole number of at least {least}, not {value!r}.")


def require_positive(key: str, value: object) -> None:
    """Refuse the setting `key` unless its value is a number above 0."""
    require(isinstance(value, int | float) and value > 0, f"{key} must be above 0, not {value!r}.")
