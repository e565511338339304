"""Checking that data from a file has the structure with which it was written."""

import reprlib
from pathlib import Path
from typing import Any

from framework.core.errors import DamagedFileError

COUNT = range(2**63)  # the schema of a whole number that is not negative, and fits an int64


def is_number(value: Any) -> bool:
    """Whether the value is any kind of number. A task's metrics and weights may be numpy's numbers, or booleans."""
    try:
        return not isinstance(value, str | bytes) and isinstance(float(value), float)
    except (TypeError, ValueError, OverflowError):
        return False


def check_schema(value: Any, schema: Any, path: Path, name: str = "") -> None:
    """Raise a `DamagedFileError` that names the first part of `value` that does not fit the schema.

    Args:
        value: What was read from the file.
        schema: A type, a range of ints, a predicate, a literal, or a tuple of alternatives. `[schema]` stands for a
            list, `{str: schema}` for a dict with any keys, and any other dict for a dict with at least those keys.
        path: The file, for the message.
        name: Where `value` lies in the file, for the message.
    """
    alternatives = schema if isinstance(schema, tuple) else (schema,)
    fitting = [alternative for alternative in alternatives if _fits_outwardly(value, alternative)]
    if not fitting:
        raise DamagedFileError(f"{path} is damaged: {name or 'it'} cannot be {reprlib.repr(value)}")
    schema = fitting[0]
    if isinstance(schema, list):
        for index, item in enumerate(value):
            check_schema(item, schema[0], path, f"{name}[{index}]")
    elif isinstance(schema, dict):
        fields = dict.fromkeys(value, schema[str]) if str in schema else schema
        for key, field_schema in fields.items():
            field_name = f"{name}.{key}" if name else str(key)
            if key not in value:
                raise DamagedFileError(f"{path} is damaged: {field_name} is missing")
            check_schema(value[key], field_schema, path, field_name)


def _fits_outwardly(value: object, schema: Any) -> bool:
    """Whether the value fits, leaving aside what a list or dict contains."""
    if isinstance(schema, type):
        return isinstance(value, schema)
    if isinstance(schema, range):
        return type(value) is int and value in schema
    if isinstance(schema, list | dict):
        return isinstance(value, type(schema))
    if callable(schema):
        return schema(value)
    return type(value) is type(schema) and value == schema
