"""Keeping credentials out of everything that a run writes."""

import re
from fnmatch import fnmatch

# Files and folders with such names are left out of a sweep's copy of the code, and of the recorded git diff.
SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc"),
    *("*.pem", "*.key", "id_rsa*", "id_ed25519*", "*secret*", "*credential*"),
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_SHORTEST_SECRET = 8  # Hiding shorter values, such as a rank or a user name, would blot out ordinary text.

_references: dict[str, str] = {}  # for each remembered value, the `${oc.env:NAME}` that stands for it


def remember(variable: str, value: str) -> None:
    """Note a value that the config read from an environment variable, so that `scrub` hides it."""
    if len(value) >= _SHORTEST_SECRET:
        _references[value] = f"${{oc.env:{variable}}}"


def scrub(text: str) -> str:
    """Replace each remembered value with its `${oc.env:NAME}`, and take the logins out of URLs."""
    for value, reference in _references.items():
        text = text.replace(value, reference)
    return _URL_LOGIN.sub("", text)


def is_secret_file(name: str) -> bool:
    """Whether a file or folder with this name is likely to hold credentials."""
    return any(fnmatch(name.lower(), pattern) for pattern in SECRET_FILES)
