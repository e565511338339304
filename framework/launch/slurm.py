"""Reading Slurm: the tasks of a step as ranks, and the state of jobs in its queue."""

import os
import re
import subprocess
import sys
import zlib

from framework.core.errors import RunError

_PORTS = range(20_000, 32_000)  # below those that the kernel hands out


def join_tasks() -> None:
    """Describe the tasks of a step as ranks, in the variables that torchrun would set. Call it before torch loads."""
    env = os.environ
    if "RANK" in env:
        return
    if env.get("SUBMITIT_EXECUTOR") == "local":
        size = here = int(env["SUBMITIT_LOCAL_NTASKS"])
        rank = local_rank = env["SUBMITIT_LOCAL_GLOBALID"]
        step = env["SUBMITIT_LOCAL_JOB_ID"]
    elif "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:  # a shell is one task of its step
        size, here = (
            int(env["SLURM_STEP_NUM_TASKS"]),
            _per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])],
        )
        # With --gpus-per-task, each task sees only its own GPU.
        rank, local_rank = env["SLURM_PROCID"], "0" if "SLURM_GPUS_PER_TASK" in env else env["SLURM_LOCALID"]
        step = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    else:
        return
    if size == 1:
        return
    env.update(RANK=rank, WORLD_SIZE=str(size), LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=str(here))
    env.setdefault("MASTER_ADDR", "127.0.0.1" if here == size else _first_host(env["SLURM_STEP_NODELIST"]))
    env.setdefault("MASTER_PORT", str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)]))
    env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK", "1"))
    if here == size and sys.platform == "linux":
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _per_node(counts: str) -> list[int]:
    """Slurm writes [2, 2, 2, 1] as 2(x3),1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str:
    """Of a list such as gpu[07-09,12],big1."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def job_states() -> dict[str, str]:
    """This user's jobs by id. Slurm forgets a job some minutes after its end.

    submitit would ask sacct, which not every cluster has, and would then wait forever for a job that was killed.
    """
    command = ["squeue", f"--user={os.getuid()}", "--all", "--array", "--states=all", "--noheader", "--format=%i %T"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return dict(line.split() for line in ask(command, unfiltered).splitlines())


def ask(command: list[str], env: dict[str, str] | None = None) -> str:
    try:
        # In a session of its own, so that Ctrl-C does not look like Slurm's failure.
        done = subprocess.run(command, env=env, capture_output=True, text=True, start_new_session=True)
    except OSError as error:
        raise RunError(f"Slurm's {command[0]} cannot be run: {error.strerror}.") from error
    if done.returncode:
        raise RunError(f"Slurm's {command[0]} failed: {done.stderr.strip()}")
    return done.stdout
