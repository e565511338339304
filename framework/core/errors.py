"""The failures that the framework explains in its own words, and the exit statuses."""

import difflib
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


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"


def nearest(word: object, known: Iterable[object]) -> str:
    """A sentence that points from a wrong name to the real one, or lists the real ones."""
    names = sorted(map(str, known))
    if close := difflib.get_close_matches(str(word), names, n=1):
        return f"Did you mean {close[0]}?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}."


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def require_choice(key: str, value: object, choices: Iterable[object]) -> None:
    known = list(choices)
    if value not in known:
        raise ConfigError(f"{key} cannot be {value!r}. {nearest(value, known)}")


def require_count(key: str, value: object, least: int = 1) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool) and value >= least
    require(whole, f"{key} must be a whole number of at least {least}, not {value!r}.")


def require_positive(key: str, value: object) -> None:
    require(isinstance(value, int | float) and value > 0, f"{key} must be above 0, not {value!r}.")
