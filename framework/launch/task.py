"""A sweep's job in a process that submitit has started: one task of perhaps several."""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from hydra import version
from hydra.core.utils import setup_globals
from omegaconf import DictConfig
from submitit.core.utils import UncompletedJobError

from framework.config.job import Job
from framework.config.stored import reconcile
from framework.core.errors import EXIT_STATUS, RunError
from framework.distributed.signals import interruption
from framework.launch import forking, hydra_job, slurm, snapshot
from framework.launch.failures import Failure
from framework.rundir.directory import RunDir
from framework.terminal.console import console

_LAST_WORDS = 1  # seconds for a rank that has failed to say why


@dataclass
class Task:
    """Travels as a pickle, so the batch script holds none of the job's values."""

    master: DictConfig
    job: Job
    number: int
    code: snapshot.Frozen | None

    def checkpoint(self) -> Any:
        """What submitit requeues. All progress is in the job's directory."""
        return submitit.helpers.DelayedSubmission(self)

    def __call__(self) -> None:
        place = submitit.JobEnvironment()
        with interruption.listening():
            status = self._work(place)
            if status not in (0, EXIT_STATUS["interrupted"]):
                sys.stdout.flush()
                os._exit(status)  # a normal exit would wait for threads that are waiting for other ranks
            requeue = status and place.global_rank == 0 and self._was_displaced(place)
        if requeue:
            try:
                signal.raise_signal(place._usr_sig())  # submitit's handler is back: it requeues, and exits
            except UncompletedJobError as error:
                console.print(str(error))

    def _work(self, place: Any) -> int:
        slurm.join_tasks()
        version.setbase("1.3")
        setup_globals()
        job = self.job
        job.changes = reconcile(job.directory, job.settings)  # a requeued job has moved on since its submission
        if job.changes.finished:
            return 0
        snapshot.use(self.code)
        with forking.without_collection():
            from framework.launch.execute import execute
            from framework.launch.pool import carry_out
        if place.num_tasks == 1 and job.settings["ranks"] != 1:
            forking.stay_forkable()

        notes = [place.paths.folder / f"{place.job_id}_{rank}.failure" for rank in range(1, place.num_tasks)]
        if place.global_rank == 0:
            status = carry_out(self.master, job, self.number)
            if status == EXIT_STATUS["failed"] and notes:
                _record_the_cause(notes, job.directory)
            return status
        outcome = hydra_job.around(self.master, job, self.number, execute)
        if isinstance(outcome, int):
            return outcome
        outcome.show()
        if outcome.status == "failed" and not outcome.secondary:
            outcome.reason = f"On rank {place.global_rank}: {outcome.reason}"
            notes[place.global_rank - 1].write_bytes(pickle.dumps(outcome))
        return outcome.exit_status

    def _was_displaced(self, place: Any) -> bool:
        """By pre-emption or the time limit, and not by the user."""
        result = RunDir(self.job.directory).read_result()
        reason = interruption.reason or (result and result.reason)  # the signal may have reached only another rank
        if place.cluster != "slurm":
            return reason == place._usr_sig().name
        if reason not in (place._usr_sig().name, "SIGTERM"):
            return False
        # Pre-emption, scancel and Slurm's own requeue all send SIGTERM. The last two change the state first.
        with suppress(RunError):
            return slurm.job_states().get(place.job_id) == "RUNNING"
        return reason != "SIGTERM"


def _record_the_cause(notes: list[Path], directory: Path) -> None:
    """When another rank fails, rank 0 sees only a lost connection. The others still wait if it failed first."""
    time.sleep(_LAST_WORDS)
    if written := [note for note in notes if note.exists()]:
        cause: Failure = pickle.loads(min(written, key=lambda note: note.stat().st_mtime_ns).read_bytes())
        cause.record(directory)
