"""Choosing the directory that a command works in."""

import copy
import glob
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.core.errors import ConfigError, require
from framework.rundir.directory import create_new

_NOW = re.compile(r"\$\{now:[^}]*\}")
_ANY_TIME = "<time>"


def choose_directory(master: DictConfig, kind: Literal["run", "sweep"]) -> tuple[Path, bool]:
    """Resolve `hydra.run.dir` or `hydra.sweep.dir`, and say whether the directory must be a new one.

    A directory with the time in its name is a new one, unless Slurm or torchrun has restarted the command that made it.
    In any other, the command continues whatever is there.
    """
    node = master.hydra[kind]
    path = _resolve(node, kind)
    unresolved: Any = OmegaConf.to_container(node, resolve=False)
    template = str(unresolved["dir"])
    if not _NOW.search(template):
        return path, False
    suffix = _restart_suffix()
    restarted = any(int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    if restarted and suffix:
        timeless = copy.deepcopy(node)
        timeless.dir = _NOW.sub(_ANY_TIME, template)
        pattern = glob.escape(f"{_resolve(timeless, kind)}{suffix}").replace(_ANY_TIME, "*")
        if earlier := glob.glob(pattern):
            return Path(max(earlier, key=os.path.getmtime)), False
    return path.with_name(path.name + suffix), True


def create_directory(path: Path) -> Path:
    """Make a new directory, with a number after its name if the name is taken."""
    # Each machine's agent counts restarts by itself, so the ranks could not agree on whether this is one.
    require(
        not _torchrun_may_restart() or os.environ.get("GROUP_WORLD_SIZE", "1") == "1",
        "With --max-restarts on several machines, set hydra.run.dir, so that a restart continues the same run.",
    )
    return create_new(path)


def _resolve(node: DictConfig, kind: str) -> Path:
    try:
        return Path(str(node.dir)).expanduser()
    except OmegaConfBaseException as error:
        raise ConfigError(f"hydra.{kind}.dir cannot be resolved: {str(error).splitlines()[0]}") from error


def _torchrun_may_restart() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def _restart_suffix() -> str:
    """The end of a directory's name by which a restarted command finds it again, or nothing if none can restart."""
    if "SLURM_JOB_ID" in os.environ:
        return f"_slurm-{os.environ['SLURM_JOB_ID']}-{_short_hash(sys.argv[1:])}"
    if _torchrun_may_restart():  # People reuse a run id, but the agent is a new process each time.
        return f"_torchrun-{_short_hash([os.environ.get('TORCHELASTIC_RUN_ID'), os.getppid(), sys.argv[1:]])}"
    return ""


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]
