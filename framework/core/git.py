"""Asking git."""

import subprocess
from pathlib import Path
from typing import Any

from framework.core.secrets import SECRET_FILES, scrub

_DIFF_LIMIT = 2**20


def git(folder: Path, *arguments: str) -> str | None:
    """git's output, or None outside a repository or without git."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


# A sweep notes the state once, at submission, for all its jobs.
submitted_git_state: dict[Path, dict[str, Any] | None] = {}


def git_state(folder: Path) -> dict[str, Any] | None:
    if folder in submitted_git_state:
        return submitted_git_state[folder]
    head = git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
    if head is None:
        return None
    hidden = [f":(top,exclude,icase,glob)**/{pattern}{inside}" for pattern in SECRET_FILES for inside in ("", "/**")]
    diff = git(folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", ":/", *hidden) or ""
    commit, branch = head.split()
    return {
        "commit": commit,
        "branch": branch,
        "remote": scrub((git(folder, "remote", "get-url", "origin") or "").strip()) or None,
        "diff": scrub(diff)[:_DIFF_LIMIT],
        "diff_is_complete": len(diff) <= _DIFF_LIMIT,
    }
