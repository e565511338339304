"""Talking to Slurm, and to submitit's stand-in for it on this machine. Jobs are known by submitit's ids."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.core.errors import RunError, require

# The states in which Slurm is done with a job. ENDED stands for a job that Slurm has forgotten.
CLEAN_ENDS = ("COMPLETED", "ENDED")
CUT_SHORT = ("CANCELLED", "PREEMPTED", "TIMEOUT", "DEADLINE")
_ENDS = (*CLEAN_ENDS, *CUT_SHORT, "FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL")
_PORTS = range(20_000, 32_000)  # below those that the kernel hands out


class SlurmCluster:
    """A real Slurm cluster, reached through its commands."""

    longest_wait = 30.0  # the most seconds between two calls of `ended`

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Refuse values of `hydra.launcher` that cannot work here."""
        require(
            shutil.which("sbatch"),
            "This machine has no sbatch. To try the jobs here, use hydra/launcher=submitit_local.",
        )
        require(
            settings["signal_delay_s"] < 60 * settings["timeout_min"],
            "hydra.launcher.signal_delay_s leaves no time to train. Lower it, or raise hydra.launcher.timeout_min.",
        )
        # submitit quotes each value, but a quoted line break would still end its #SBATCH comment.
        for key, value in {**settings, **settings["additional_parameters"]}.items():
            require(key == "setup" or "\n" not in f"{key}{value}", f"hydra.launcher: {key!r} cannot have a line break.")
        require(
            not re.search(r"[%\\]", settings["submitit_folder"].removesuffix("%j")),
            f"Slurm would take the % or \\ in {settings['submitit_folder']} for a pattern. Use another directory.",
        )

    def ended(self, ids: Collection[str]) -> dict[str, str]:
        """Return those of the jobs that are over, each with its last state."""
        states = slurm_job_states()
        return {job: state for job in ids if (state := states.get(job, "ENDED")) in _ENDS}

    def stop(self, ids: Collection[str]) -> None:
        """Ask the jobs to save and end. This may be repeated."""
        _run_slurm(["scancel", "--quiet", *ids])

    def cancel_command(self, ids: Collection[str]) -> str:
        """The shell command with which a user stops the jobs."""
        arrays = {job.partition("_")[0] for job in ids}
        return f"scancel {' '.join(sorted(arrays))}"


class LocalCluster:
    """The same for submitit's local mode. A job's id is the process id of its controller, which passes SIGTERM on."""

    longest_wait = 0.2

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        require(settings["nodes"] == 1, "hydra/launcher=submitit_local has one node. Use hydra/launcher=slurm.")

    def ended(self, ids: Collection[str]) -> dict[str, str]:
        return {pid: "ENDED" for pid in ids if not self._is_running(pid)}

    def stop(self, ids: Collection[str]) -> None:
        for pid in filter(self._is_running, ids):
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGTERM)

    def cancel_command(self, ids: Collection[str]) -> str:
        return f"kill {' '.join(ids)}"

    def _is_running(self, pid: str) -> bool:
        with suppress(ChildProcessError):
            ended_pid, _ = os.waitpid(int(pid), os.WNOHANG)
            return ended_pid == 0
        with suppress(OSError):  # It is no child of this process, so an earlier command started it.
            return b"submitit.local" in Path("/proc", pid, "cmdline").read_bytes()
        return False


# The keys are submitit's names for them.
CLUSTERS: dict[str, SlurmCluster | LocalCluster] = {"slurm": SlurmCluster(), "local": LocalCluster()}


def slurm_job_states() -> dict[str, str]:
    """Ask for the states of this user's jobs, by id. Slurm forgets a job some minutes after its end.

    submitit would ask sacct, which not every cluster has, and would then wait forever for a job that was killed.
    """
    command = ["squeue", f"--user={os.getuid()}", "--all", "--array", "--states=all", "--noheader", "--format=%i %T"]
    without_filters = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return dict(line.split() for line in _run_slurm(command, without_filters).splitlines())


def _run_slurm(command: list[str], env: dict[str, str] | None = None) -> str:
    try:
        # In a session of its own, the command does not get a Ctrl-C, which would look like a failure of Slurm's.
        done = subprocess.run(command, env=env, capture_output=True, text=True, start_new_session=True)
    except OSError as error:
        raise RunError(f"Slurm's {command[0]} cannot be run: {error.strerror}.") from error
    if done.returncode:
        raise RunError(f"Slurm's {command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def join_tasks() -> None:
    """If this process is one of several tasks of a Slurm step, set the variables that torchrun would set for a rank.

    Call this before torch loads.
    """
    env = os.environ
    if "RANK" in env:
        return
    if env.get("SUBMITIT_EXECUTOR") == "local":
        tasks = int(env["SUBMITIT_LOCAL_NTASKS"])
        tasks_here = tasks
        rank = env["SUBMITIT_LOCAL_GLOBALID"]
        local_rank = rank
        step = env["SUBMITIT_LOCAL_JOB_ID"]
    elif "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:  # An interactive shell runs alone.
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        tasks_here = _expand_counts(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
        rank = env["SLURM_PROCID"]
        # With --gpus-per-task, each task sees only its own GPU.
        local_rank = "0" if "SLURM_GPUS_PER_TASK" in env else env["SLURM_LOCALID"]
        step = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    else:
        return
    if tasks == 1:
        return
    one_node = tasks_here == tasks
    env.update(RANK=rank, WORLD_SIZE=str(tasks), LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=str(tasks_here))
    env.setdefault("MASTER_ADDR", "127.0.0.1" if one_node else _first_host(env["SLURM_STEP_NODELIST"]))
    env.setdefault("MASTER_PORT", str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)]))
    env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK", "1"))
    if one_node and sys.platform == "linux":
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")


def _expand_counts(counts: str) -> list[int]:
    """Read Slurm's `2(x3),1` as [2, 2, 2, 1]."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def _first_host(hosts: str) -> str:
    """Return `gpu07` for a list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]
