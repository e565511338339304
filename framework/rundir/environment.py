"""Writing environment.json, which records the machine, packages and command of each start of a run."""

import os
import platform
import sys
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import torch

from framework.core.files import read_json_object, write_json
from framework.core.git import git_state
from framework.core.secrets import scrub
from framework.rundir.directory import RunDir

# For each cluster scheduler, the variables to record. The first is set in every one of its jobs.
_CLUSTER_VARIABLES = {
    "slurm": [
        "SLURM_JOB_ID",
        "SLURM_JOB_NAME",
        "SLURM_JOB_PARTITION",
        "SLURM_JOB_ACCOUNT",
        "SLURM_JOB_NODELIST",
        "SLURM_JOB_NUM_NODES",
        "SLURM_NTASKS",
        "SLURM_CPUS_PER_TASK",
        "SLURM_ARRAY_JOB_ID",
        "SLURM_ARRAY_TASK_ID",
        "SLURM_RESTART_COUNT",
        "SLURM_CLUSTER_NAME",
    ],
    "lsf": ["LSB_JOBID", "LSB_JOBINDEX", "LSB_JOBNAME", "LSB_QUEUE", "LSB_HOSTS", "LSB_DJOB_NUMPROC"],
}


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def write_environment(directory: Path, step: int, ranks: int, device: torch.device) -> None:
    """Describe this start of the run. What differed at earlier starts is kept under `earlier`."""
    path = RunDir(directory).environment
    current = {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "step": step,
        "command": [scrub(word) for word in sys.argv],
        "ranks": ranks,
        "threads": torch.get_num_threads(),
        "device": str(device),
        "gpus": _gpus() if device.type == "cuda" else [],
        "host": platform.node(),
        "cluster": _cluster(),
        **installation(),
        "git": git_state(Path.cwd()),
    }
    previous = read_json_object(path) if path.exists() else {}
    earlier = previous.pop("earlier", [])
    if previous:
        earlier.append({key: value for key, value in previous.items() if current.get(key) != value})
    write_json(path, {**current, "earlier": earlier})


def recorded_threads(directory: Path, ranks: int) -> int | None:
    """The thread count of the run's latest start, if that had as many ranks. Another count would round differently."""
    path = RunDir(directory).environment
    recorded = read_json_object(path) if path.exists() else {}
    return recorded.get("threads") if recorded.get("ranks") == ranks else None


@cache
def installation() -> dict[str, Any]:
    """Describe the machine and the installed packages."""
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cpu": {"name": _cpu_name(), "cores": usable_cores()},
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "packages": _package_versions(),
    }


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _package_versions() -> dict[str, str]:
    """Read the versions from folder names, because opening each package's metadata would delay every start."""
    versions = {}
    for place in reversed(sys.path):
        for folder in Path(place).glob("*.dist-info"):
            name, _, version = folder.stem.rpartition("-")
            versions[name] = version
    return dict(sorted(versions.items()))


def _gpus() -> list[dict[str, Any]]:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        {"name": gpu.name, "memory_bytes": gpu.total_memory, "capability": f"{gpu.major}.{gpu.minor}"} for gpu in gpus
    ]


def _cluster() -> dict[str, str] | None:
    for scheduler, variables in _CLUSTER_VARIABLES.items():
        if variables[0] in os.environ:
            return {"scheduler": scheduler} | {name: os.environ[name] for name in variables if name in os.environ}
    return None
