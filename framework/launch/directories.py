"""Which directory a command works in."""

import hashlib
import os
import sys
from pathlib import Path

from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from framework.core.errors import ConfigError
from framework.records.directory import create_new


def choose(node: DictConfig) -> tuple[Path, bool]:
    """From `hydra.run` or `hydra.sweep`: the directory, and whether it is meant to be a new one.

    One whose name has the time in it is new, unless Slurm has requeued the job that made it.
    """
    try:
        path = Path(str(node.dir)).expanduser()
    except OmegaConfBaseException as error:
        raise ConfigError(f"{node._get_full_key('dir')} cannot be resolved: {str(error).splitlines()[0]}") from error
    if "${now:" not in str(node._get_node("dir")):
        return path, False
    if "SLURM_JOB_ID" in os.environ:
        command = hashlib.sha256(repr(sys.argv[1:]).encode()).hexdigest()[:6]
        mark = f"_slurm-{os.environ['SLURM_JOB_ID']}-{command}"
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) and (earlier := sorted(path.parent.glob(f"*{mark}"))):
            return earlier[-1], False
        path = path.with_name(path.name + mark)
    return path, True


def claim(path: Path, new: bool) -> Path:
    return create_new(path) if new else path


def remove_if_unused(directory: Path) -> None:
    if directory.is_dir() and {path.name for path in directory.iterdir()} <= {".lock"}:
        (directory / ".lock").unlink(missing_ok=True)
        directory.rmdir()
