"""environment.json: what a run ran on."""

import os
import platform
import sys
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import torch

from framework.core.files import read_object, write_json
from framework.core.git import git_state
from framework.core.secrets import scrub

_CLUSTERS = {
    "slurm": [
        f"SLURM_{name}"
        for name in [
            "JOB_ID",
            "JOB_NAME",
            "JOB_PARTITION",
            "JOB_ACCOUNT",
            "JOB_NODELIST",
            "JOB_NUM_NODES",
            "NTASKS",
            "CPUS_PER_TASK",
            "ARRAY_JOB_ID",
            "ARRAY_TASK_ID",
            "RESTART_COUNT",
            "CLUSTER_NAME",
        ]
    ],
    "lsf": ["LSB_JOBID", "LSB_JOBINDEX", "LSB_JOBNAME", "LSB_QUEUE", "LSB_HOSTS", "LSB_DJOB_NUMPROC"],
}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def write_environment(directory: Path, step: int, ranks: int, device: torch.device) -> None:
    """Describe this start. What differed at earlier ones is kept under `earlier`."""
    path = directory / "environment.json"
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count() * (device.type == "cuda"))]
    now = {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "step": step,
        "command": [scrub(word) for word in sys.argv],
        "ranks": ranks,
        "threads": torch.get_num_threads(),
        "device": str(device),
        "gpus": [
            {"name": gpu.name, "memory_bytes": gpu.total_memory, "capability": f"{gpu.major}.{gpu.minor}"}
            for gpu in gpus
        ],
        "host": platform.node(),
        "cluster": _cluster(),
        **installation(),
        "git": git_state(Path.cwd()),
    }
    before = read_object(path) if path.exists() else {}
    earlier = before.pop("earlier", [])
    if before:
        earlier.append({key: value for key, value in before.items() if now.get(key) != value})
    write_json(path, {**now, "earlier": earlier})


def recorded_threads(directory: Path, ranks: int) -> int | None:
    """The thread count changes rounding, so a run keeps its own for as long as it keeps its ranks."""
    path = directory / "environment.json"
    recorded = read_object(path) if path.exists() else {}
    return recorded.get("threads") if recorded.get("ranks") == ranks else None


@cache
def installation() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = [line.partition(":")[2].strip() for line in cpuinfo.splitlines() if line.startswith("model name")]
    # The folders' names say enough, and reading each package's metadata would delay every start.
    folders = [found.stem.rpartition("-") for place in reversed(sys.path) for found in Path(place).glob("*.dist-info")]
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cpu": {"name": names[0] if names else platform.machine(), "cores": usable_cores()},
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "packages": dict(sorted({name: version for name, _, version in folders}.items())),
    }


def _cluster() -> dict[str, str] | None:
    for scheduler, variables in _CLUSTERS.items():
        if variables[0] in os.environ:
            return {"scheduler": scheduler} | {name: os.environ[name] for name in variables if name in os.environ}
    return None
