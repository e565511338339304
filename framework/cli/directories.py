"""Which directory a command works in."""

import copy
import glob
import hashlib
import os
import re
import sys
from pathlib import Path

from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from framework.core.errors import ConfigError, require
from framework.rundir.directory import create_new

_TIME = re.compile(r"\$\{now:[^}]*\}")
_ANY_TIME = "<time>"


def choose(node: DictConfig) -> tuple[Path, bool]:
    """From `hydra.run` or `hydra.sweep`: the directory, and whether it is meant to be a new one.

    One whose name has the time in it is new, unless Slurm or torchrun has restarted the command that made it.
    """
    path, written = _resolved(node), str(node._get_node("dir"))
    if not _TIME.search(written):
        return path, False
    mark = _mark()
    if any(int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")) and mark:
        timeless = copy.deepcopy(node)
        timeless.dir = _TIME.sub(_ANY_TIME, written)
        pattern = glob.escape(f"{_resolved(timeless)}{mark}").replace(_ANY_TIME, "*")
        if earlier := glob.glob(pattern):
            return Path(max(earlier, key=os.path.getmtime)), False
    return path.with_name(path.name + mark), True


def _resolved(node: DictConfig) -> Path:
    try:
        return Path(str(node.dir)).expanduser()
    except OmegaConfBaseException as error:
        raise ConfigError(f"{node._get_full_key('dir')} cannot be resolved: {str(error).splitlines()[0]}") from error


def _torchrun_restarts() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def _mark() -> str:
    """The end of a directory's name, by which a restarted command finds it again."""
    if "SLURM_JOB_ID" in os.environ:
        return f"_slurm-{os.environ['SLURM_JOB_ID']}-{_short(sys.argv[1:])}"
    if _torchrun_restarts():  # people reuse a run id, but the agent is a new process each time
        return f"_torchrun-{_short([os.environ.get('TORCHELASTIC_RUN_ID'), os.getppid(), sys.argv[1:]])}"
    return ""


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]


def claim(path: Path, new: bool) -> Path:
    if not new:
        return path
    # Each machine's agent counts restarts by itself, so the ranks could not agree on whether this is one.
    require(
        not _torchrun_restarts() or os.environ.get("GROUP_WORLD_SIZE", "1") == "1",
        "With --max-restarts on several machines, set hydra.run.dir, so that a restart continues the same run.",
    )
    return create_new(path)


def remove_if_unused(directory: Path) -> None:
    if directory.is_dir() and {path.name for path in directory.iterdir()} <= {".lock"}:
        (directory / ".lock").unlink(missing_ok=True)
        directory.rmdir()
