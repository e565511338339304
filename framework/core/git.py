"""Asking git about the code that a run is made from."""

import subprocess
from pathlib import Path
from typing import Any

from framework.core.secrets import SECRET_FILES, scrub

_LONGEST_DIFF = 2**20  # in characters

# The answers that `git_state` gives instead of asking git. A sweep's jobs run from a copy of the code, so they record
# the state that the sweep noted when it was submitted.
submitted_git_state: dict[Path, dict[str, Any] | None] = {}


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
    excluded = [f":(top,exclude,icase,glob)**/{pattern}{inside}" for pattern in SECRET_FILES for inside in ("", "/**")]
    diff = git(folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", ":/", *excluded) or ""
    return {
        "commit": commit,
        "branch": branch,
        "remote": scrub(remote.strip()) or None,
        "diff": scrub(diff)[:_LONGEST_DIFF],
        "diff_is_complete": len(diff) <= _LONGEST_DIFF,
    }
