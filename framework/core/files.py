"""Writing files so that a kill leaves the old or the new, and reading ones that may be damaged."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from framework.core.errors import ConfigError, DamagedFileError, RunError

_LONGEST_LINE = 2**24


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path in a failure to write, which the operating system's error often does not."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}") from error


def sync(path: Path) -> None:
    """Make a file, or a directory's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # numpy's numbers stay numbers


def to_json(value: Any, indent: int | None = None, default: Callable[[Any], Any] = _plain) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    try:
        return json.dumps(value, indent=indent, default=default, allow_nan=False)
    except ValueError:
        return to_json(json.loads(json.dumps(value, default=default), parse_constant=lambda _: None), indent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=1) + "\n")


def read_text(path: Path) -> str:
    """A file that a person wrote, with any byte-order mark and line endings."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from error


def read_object(path: Path, limit: int = 2**28) -> dict[str, Any]:
    """The JSON object in a file of at most `limit` bytes."""
    try:
        if not path.is_file() or path.stat().st_size > limit:
            raise ValueError(f"it is missing, or larger than {limit:,} bytes")
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} cannot be read: {error}") from error
    return value


def read_lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each whole line of a JSON Lines log with its value. A last line that a kill tore is left out."""
    if not path.exists():
        return
    if not path.is_file():
        raise DamagedFileError(f"{path} is not a plain file.")
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                if file.read(1):
                    raise DamagedFileError(f"{path}, line {number}, is not JSON: {error}") from error
                return
            if not isinstance(value, dict):
                raise DamagedFileError(f"{path}, line {number}, is not a JSON object.")
            if line.endswith(b"\n"):
                yield line, value


@contextmanager
def new_directory(path: Path) -> Iterator[Path]:
    """Fill a draft, which then takes the place of `path` and of whatever was there."""
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        commit_directory(draft, path)


def commit_directory(draft: Path, path: Path) -> None:
    replaced = path.with_name(f".{path.name}.replaced")
    sync(draft)
    if path.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        path.rename(replaced)
    draft.rename(path)
    sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)
