"""Writing files so that a kill leaves either the old content or the new, and reading files that may be damaged."""

import json
import os
import re
import reprlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from framework.core.errors import ConfigError, DamagedFileError, RunError

_LONGEST_LINE = 2**24  # in bytes; a damaged log may have no line ends at all
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)

COUNT = range(2**63)  # the schema of a whole number that is not negative, and fits an int64


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a `RunError` that names the path, as the system's own error often does not."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}") from error


def fsync(path: Path) -> None:
    """Make a file, or a directory's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write or replace a UTF-8 file atomically."""
    draft = _draft_of(path)
    with writing(path):
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            fsync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write or replace a file of strict JSON atomically."""
    write_text(path, to_json(value, indent=1) + "\n")


@contextmanager
def new_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory to fill. On success it takes the place of `path`, and of whatever was there."""
    draft = _draft_of(path)
    with writing(path):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        commit_directory(draft, path)


def commit_directory(draft: Path, path: Path) -> None:
    """Rename a finished directory to `path`. A kill midway leaves the earlier one as `.NAME.replaced`."""
    replaced = path.with_name(f".{path.name}.replaced")
    fsync(draft)
    if path.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        path.rename(replaced)
    draft.rename(path)
    fsync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _as_json_value(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # Arrays and numpy's numbers stay numbers.


def to_json(value: object, indent: int | None = None, default: Callable[[Any], object] = _as_json_value) -> str:
    """Return strict JSON, in which NaN and infinity become null. `default` converts what JSON has no type for."""
    try:
        return json.dumps(value, indent=indent, default=default, allow_nan=False)
    except ValueError:
        with_nulls = json.loads(json.dumps(value, default=default), parse_constant=lambda _: None)
        return to_json(with_nulls, indent)


def escape_formula(cell: object) -> object:
    """Put an apostrophe before a CSV cell whose text a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def read_text(path: Path) -> str:
    """Read a UTF-8 file that a person wrote, with or without a byte-order mark, and with any line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from error


def read_json_object(path: Path, limit: int = 2**28) -> dict[str, Any]:
    """Read the JSON object in a file of at most `limit` bytes. Anything else raises `DamagedFileError`."""
    try:
        if not path.is_file() or path.stat().st_size > limit:
            raise ValueError(f"it is missing, or larger than {limit:,} bytes")
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} cannot be read: {error}") from error
    return value


def read_json_lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield each line of a JSON Lines log, if it exists, with its object. A last line that a kill tore is left out."""
    if not path.exists():
        return
    if not path.is_file():
        raise DamagedFileError(f"{path} is not a plain file.")
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                if file.read(1):  # More follows, so it is not a torn last line.
                    raise DamagedFileError(f"{path}, line {number}, is not JSON: {error}") from error
                return
            if not isinstance(value, dict):
                raise DamagedFileError(f"{path}, line {number}, is not a JSON object.")
            if line.endswith(b"\n"):
                yield line, value


def is_number(value: Any) -> bool:
    """Whether the value is any kind of number. A task's metrics and weights may be numpy's numbers, or booleans."""
    try:
        return not isinstance(value, str | bytes) and isinstance(float(value), float)
    except (TypeError, ValueError, OverflowError):
        return False


def check_schema(value: Any, schema: Any, path: Path, name: str = "") -> None:
    """Raise a `DamagedFileError` that names the first part of `value` that does not fit the schema.

    A schema is a type, a range of ints, a predicate, a literal, or a tuple of alternatives. `[schema]` stands for a
    list, `{str: schema}` for a dict with any keys, and any other dict for a dict with at least those keys. The value
    was read from `path`, where it lies under `name`.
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
