"""The list of a checkpoint's files with their checksums, and checking them."""

import json
import zlib
from pathlib import Path
from typing import Any

from framework.core.errors import ConfigError, DamagedFileError
from framework.core.files import read_object
from framework.core.schema import COUNT, check_schema

FORMAT = 1
NAME = "manifest.json"
_LIMIT = 2**24


def render(content: dict[str, Any]) -> str:
    """The manifest carries its own checksum too."""
    return json.dumps({**content, "crc32": zlib.crc32(json.dumps(content).encode())})


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / NAME
    content = read_object(path, _LIMIT)
    content.pop("crc32", None)
    if render(content).encode() != path.read_bytes():
        raise DamagedFileError(f"{path} does not match its checksum.")
    if content.get("format") != FORMAT:
        raise ConfigError(f"{directory} has format {content.get('format')!r}; this version reads format {FORMAT}.")
    files, ranks = content.get("files"), content.get("ranks")
    if not (isinstance(files, dict) and type(ranks) is int and 0 < ranks == len(files) / 2):
        raise DamagedFileError(f"{path} does not list two files for each rank.")
    expected = {f"rank-{rank}.{kind}" for rank in range(ranks) for kind in ("json", "safetensors")}
    if set(files) != expected:
        raise DamagedFileError(f"{path} names files that are not a checkpoint's.")
    check_schema(content, {"step": COUNT, "pins": [COUNT], "files": {str: {"bytes": COUNT, "crc32": COUNT}}}, path)
    return content


def verify(directory: Path, part: int = 0, parts: int = 1) -> None:
    """Check one share of the files."""
    files = read_manifest(directory)["files"]
    for name in sorted(files, key=lambda name: name.endswith("json"))[part::parts]:
        path = directory / name
        if path.is_symlink() or not path.is_file():
            raise DamagedFileError(f"{path} is missing, or is not a plain file.")
        if path.stat().st_size != files[name]["bytes"] or _checksum(path) != files[name]["crc32"]:
            raise DamagedFileError(f"{path} does not match its checksum.")


def _checksum(path: Path) -> int:
    crc, buffer = 0, memoryview(bytearray(2**20))
    try:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                crc = zlib.crc32(buffer[:count], crc)
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read: {error.strerror}.") from error
    return crc
