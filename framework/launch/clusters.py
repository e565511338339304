"""Where submitit sends jobs: Slurm, or its stand-in on this machine."""

import os
import re
import shutil
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from framework.core.errors import RunError, require
from framework.launch import slurm

# The states in which Slurm is done with a job. One that it has forgotten is ENDED.
CLEAN_ENDS = ("COMPLETED", "ENDED")
CUT_SHORT = ("CANCELLED", "PREEMPTED", "TIMEOUT", "DEADLINE")
_ENDS = (*CLEAN_ENDS, *CUT_SHORT, "FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL")


class Cluster(Protocol):
    patience: float  # seconds between two looks at the jobs, at most

    def ended(self, ids: Collection[str]) -> dict[str, str]:
        """Those of the jobs that are over, each with its last state."""

    def stop(self, ids: Collection[str]) -> None:
        """Ask the jobs to save and end. This may be repeated."""

    def cancel_command(self, ids: Collection[str]) -> str: ...


class Slurm:
    patience = 30.0

    def ended(self, ids: Collection[str]) -> dict[str, str]:
        states = slurm.job_states()
        return {each: state for each in ids if (state := states.get(each, "ENDED")) in _ENDS}

    def stop(self, ids: Collection[str]) -> None:
        slurm.ask(["scancel", "--quiet", *ids])

    def cancel_command(self, ids: Collection[str]) -> str:
        return f"scancel {' '.join(sorted({each.partition('_')[0] for each in ids}))}"


class Local:
    """A job's id is the process id of its controller, which passes SIGTERM on to the tasks."""

    patience = 0.2

    def ended(self, ids: Collection[str]) -> dict[str, str]:
        return {each: "ENDED" for each in ids if not self._is_running(each)}

    def _is_running(self, pid: str) -> bool:
        with suppress(ChildProcessError):
            return os.waitpid(int(pid), os.WNOHANG)[0] == 0
        with suppress(OSError):  # an earlier command started it
            return b"submitit.local" in Path("/proc", pid, "cmdline").read_bytes()
        return False

    def stop(self, ids: Collection[str]) -> None:
        for pid in filter(self._is_running, ids):
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGTERM)

    def cancel_command(self, ids: Collection[str]) -> str:
        return f"kill {' '.join(ids)}"


CLUSTERS: dict[str, Cluster] = {"slurm": Slurm(), "local": Local()}


def check_settings(cluster: str, settings: Mapping[str, Any]) -> None:
    if cluster == "local":
        require(settings["nodes"] == 1, "hydra/launcher=submitit_local has one node. Use hydra/launcher=slurm.")
        return
    require(
        shutil.which("sbatch"), "This machine has no sbatch. To try the jobs here, use hydra/launcher=submitit_local."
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


def submit(cluster: str, settings: Mapping[str, Any], tasks: Sequence[Any]) -> list[Any]:
    """Gives submitit's jobs. `settings` are those of Hydra's launcher, whose own way hides the jobs' ids."""
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    common = BaseQueueConf.__dataclass_fields__
    given = {key if key in common else f"{cluster}_{key}": value for key, value in settings.items()}
    limit = {key: given.pop(key) for key in ["slurm_max_num_timeout"] if key in given}
    executor = submitit.AutoExecutor(given.pop("submitit_folder"), cluster, **limit)
    # Ranks on GPUs do not notice that one of them is gone.
    executor.update_parameters(**given, slurm_srun_args=["--wait=60"])
    # Ctrl-C must not end sbatch before it has named the job, nor a local job before it has saved.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return executor.submit_array(tasks)
    except submitit.core.utils.FailedJobError as error:
        raise RunError(f"The jobs were not accepted: {error}") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
