"""Keeping credentials out of everything that a run writes, such as its logs and the state of its git repository."""

import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

# Files and folders with such names are left out of a sweep's copy of the code, and of the recorded git diff.
_SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc"),
    *("*.pem", "*.key", "id_rsa*", "id_ed25519*", "*secret*", "*credential*"),
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_SHORTEST_SECRET = 8  # Hiding shorter values, such as a rank or a user name, would blot out ordinary text.
_LONGEST_DIFF = 2**20  # in characters

_references: dict[str, str] = {}  # for each remembered value, the `${oc.env:NAME}` that stands for it

# The answers that `git_state` gives instead of asking git. A sweep's jobs run from a copy of the code, so they record
# the state that the sweep noted when it was submitted.
submitted_git_state: dict[Path, dict[str, Any] | None] = {}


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
    return any(fnmatch(name.lower(), pattern) for pattern in _SECRET_FILES)


def git(folder: Path, *arguments: str) -> str | None:
    """Run git in a folder and return its output, or None if it fails or is not installed."""
    try:
        process = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.decode(errors="replace")


def git_state(folder: Path) -> dict[str, Any] | None:
    """Return the commit, branch, remote and uncommitted changes of a folder's repository, or None if it has none."""
    if folder in submitted_git_state:
        return submitted_git_state[folder]
    head = git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
    if head is None:
        return None
    commit, branch = head.split()
    remote = git(folder, "remote", "get-url", "origin") or ""
    excluded = [f":(top,exclude,icase,glob)**/{pattern}{inside}" for pattern in _SECRET_FILES for inside in ("", "/**")]
    diff = git(folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", ":/", *excluded) or ""
    return {
        "commit": commit,
        "branch": branch,
        "remote": scrub(remote.strip()) or None,
        "diff": scrub(diff)[:_LONGEST_DIFF],
        "diff_is_complete": len(diff) <= _LONGEST_DIFF,
    }
