"""Checking that data from a file has the form in which it was written."""

import reprlib
from pathlib import Path
from typing import Any

from framework.core.errors import DamagedFileError

COUNT = range(2**63)


def is_number(value: Any) -> bool:
    """A task's metrics and weights may also be numpy's numbers, or booleans."""
    try:
        return not isinstance(value, str | bytes) and isinstance(float(value), float)
    except (TypeError, ValueError, OverflowError):
        return False


def check_schema(value: Any, form: Any, path: Path, name: str = "") -> None:
    """Refuse the file at `path`, and name the first part of its `value` that does not fit.

    A form is a type, a range, a predicate, a literal, a tuple of alternatives, `[form]` for a list,
    `{str: form}` for any mapping, or a dict of the keys that a mapping must have.
    """
    forms = form if isinstance(form, tuple) else (form,)
    fitting = [each for each in forms if _is_kind(value, each)]
    if not fitting:
        raise DamagedFileError(f"{path} is damaged: {name or 'it'} cannot be {reprlib.repr(value)}")
    form = fitting[0]
    if isinstance(form, list):
        for place, item in enumerate(value):
            check_schema(item, form[0], path, f"{name}[{place}]")
    elif isinstance(form, dict):
        for key, part in (dict.fromkeys(value, form[str]) if str in form else form).items():
            inner = f"{name}.{key}" if name else str(key)
            if key not in value:
                raise DamagedFileError(f"{path} is damaged: {inner} is missing")
            check_schema(value[key], part, path, inner)


def _is_kind(value: Any, form: Any) -> bool:
    if isinstance(form, type):
        return isinstance(value, form)
    if isinstance(form, range):
        return type(value) is int and value in form
    if isinstance(form, list | dict):
        return isinstance(value, type(form))
    return form(value) if callable(form) else type(value) is type(form) and value == form
