"""A checkpoint's manifest.json, which lists its files with their checksums.

It has the `format`, the `step`, the number of `ranks`, the `pins` (the steps that the run may roll back to), and
under `files` the `bytes` and `crc32` of each rank's rank-N.json and rank-N.safetensors.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from framework.core.errors import ConfigError, DamagedFileError
from framework.core.files import COUNT, check_schema, read_json_object

FORMAT = 1
NAME = "manifest.json"
_SCHEMA = {"step": COUNT, "pins": [COUNT], "files": {str: {"bytes": COUNT, "crc32": COUNT}}}


def render(content: dict[str, Any]) -> str:
    """Return the text of a manifest, which ends with a checksum of its own content."""
    return json.dumps({**content, "crc32": zlib.crc32(json.dumps(content).encode())})


def read_manifest(directory: Path) -> dict[str, Any]:
    """Read a checkpoint's manifest, and refuse one that is damaged or of another format."""
    path = directory / NAME
    content = read_json_object(path, limit=2**24)
    content.pop("crc32", None)
    if render(content).encode() != path.read_bytes():
        raise DamagedFileError(f"{path} does not match its checksum.")
    if content.get("format") != FORMAT:
        raise ConfigError(f"{directory} has format {content.get('format')!r}; this version reads format {FORMAT}.")
    files = content.get("files")
    ranks = content.get("ranks")
    if not (isinstance(files, dict) and type(ranks) is int and ranks > 0 and len(files) == 2 * ranks):
        raise DamagedFileError(f"{path} does not list two files for each rank.")
    if set(files) != {f"rank-{rank}.{suffix}" for rank in range(ranks) for suffix in ("json", "safetensors")}:
        raise DamagedFileError(f"{path} names files that are not a checkpoint's.")
    check_schema(content, _SCHEMA, path)
    return content


def verify(directory: Path, rank: int = 0, world_size: int = 1) -> None:
    """Compare this rank's share of a checkpoint's files with the manifest, and raise `DamagedFileError` on a fault."""
    files = read_manifest(directory)["files"]
    large_first = sorted(files, key=lambda name: name.endswith("json"))  # so that the ranks' shares are even
    for name in large_first[rank::world_size]:
        path = directory / name
        if path.is_symlink() or not path.is_file():
            raise DamagedFileError(f"{path} is missing, or is not a plain file.")
        if path.stat().st_size != files[name]["bytes"] or _checksum(path) != files[name]["crc32"]:
            raise DamagedFileError(f"{path} does not match its checksum.")


def _checksum(path: Path) -> int:
    crc = 0
    buffer = memoryview(bytearray(2**20))
    try:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                crc = zlib.crc32(buffer[:count], crc)
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read: {error.strerror}.") from error
    return crc
