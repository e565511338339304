"""Keeping credentials out of everything that a run writes."""

import re
from fnmatch import fnmatch

SECRET_FILES = (
    ".env",
    ".env.*",
    "*.env",
    ".envrc",
    ".netrc",
    ".pypirc",
    "*.pem",
    "*.key",
    "id_rsa*",
    "id_ed25519*",
    "*secret*",
    "*credential*",
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_SHORTEST = 8  # shorter values, such as a rank or a user name, would blot out ordinary text

_from_environment: dict[str, str] = {}


def remember(variable: str, value: str) -> None:
    """Note a value that the config read from the environment."""
    if len(value) >= _SHORTEST:
        _from_environment[value] = f"${{oc.env:{variable}}}"


def remembered() -> dict[str, str]:
    return _from_environment


def scrub(text: str) -> str:
    for value, reference in _from_environment.items():
        text = text.replace(value, reference)
    return _URL_LOGIN.sub("", text)


def is_secret_file(name: str) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in SECRET_FILES)
