"""A sweep's job inside a process that submitit has started. Slurm calls that a task, and a job may have several."""

import pickle
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

import submitit
from hydra import version
from hydra.core.utils import setup_globals
from omegaconf import DictConfig
from submitit.core.utils import UncompletedJobError

from framework.config.job import Job
from framework.config.stored import reconcile
from framework.core.errors import EXIT_STATUS, RunError
from framework.distributed.memory import allow_allocator_tuning
from framework.distributed.signals import interruption
from framework.launch import frozen_code
from framework.launch.clusters import join_tasks, slurm_job_states
from framework.launch.failure import Failure
from framework.launch.processes import exit_at_once, stay_forkable, without_collection
from framework.rundir.directory import RunDir
from framework.terminal.console import console

_GRACE_SECONDS = 1  # how long another rank has to say why it failed


@dataclass
class SlurmTask:
    """The function that submitit calls. It travels as a pickle, so the batch script holds none of the job's values."""

    job: Job
    master: DictConfig
    code: frozen_code.FrozenCode | None

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Tell submitit what to requeue. That is the same task, because all progress is in the job's directory."""
        return submitit.helpers.DelayedSubmission(self)

    def __call__(self) -> None:
        """Run the job, and have it requeued if the cluster interrupted it."""
        env = submitit.JobEnvironment()
        requeue_signal = signal.Signals[f"SIG{env.USR_SIG}"]
        with interruption.listening():
            outcome = self._execute(env)
            if isinstance(outcome, Failure):
                self._report(outcome, env)
                if outcome.status != "interrupted":
                    exit_at_once(outcome.exit_status)
            interrupted = isinstance(outcome, Failure) or outcome == EXIT_STATUS["interrupted"]
            requeue = interrupted and env.global_rank == 0 and self._was_preempted(env, requeue_signal)
        if requeue:
            try:
                signal.raise_signal(requeue_signal)  # submitit's own handler is back. It requeues the job, and exits.
            except UncompletedJobError as error:
                console.print(str(error))

    def _execute(self, env: submitit.JobEnvironment) -> int | Failure:
        allow_allocator_tuning()  # A cluster may be set not to pass the command's environment on.
        join_tasks()
        version.setbase("1.3")
        setup_globals()
        job = self.job
        job.changes = reconcile(job.directory, job.settings)  # A requeued job has moved on since its submission.
        if job.changes.finished:
            return 0
        frozen_code.use(self.code)
        with without_collection():
            from framework.launch.execute import execute
        if env.num_tasks == 1 and job.settings["ranks"] != 1:
            stay_forkable()
        return execute(job, self.master)

    def _report(self, failure: Failure, env: submitit.JobEnvironment) -> None:
        """Store why the job failed. Rank 0 sees only a lost connection if another rank failed, so those leave notes."""
        failure.show()
        notes = {rank: env.paths.folder / f"{env.job_id}_{rank}.failure" for rank in range(1, env.num_tasks)}
        if env.global_rank != 0:
            if failure.status == "failed" and not failure.secondary:
                failure.reason = f"On rank {env.global_rank}: {failure.reason}"
                notes[env.global_rank].write_bytes(pickle.dumps(failure))
            return
        failure.record(self.job.directory)
        if failure.status == "failed" and notes:
            time.sleep(_GRACE_SECONDS)  # If rank 0 failed first, the others are still waiting for it and write none.
            if written := [note for note in notes.values() if note.exists()]:
                first = min(written, key=lambda note: note.stat().st_mtime_ns)
                pickle.loads(first.read_bytes()).record(self.job.directory)

    def _was_preempted(self, env: submitit.JobEnvironment, requeue_signal: signal.Signals) -> bool:
        """Whether the cluster took the allocation away, or its time ran out. A stop or a pause is neither."""
        result = RunDir(self.job.directory).outcome()
        if result.paused:
            return False
        reason = interruption.reason or result.reason  # The signal may have reached only another rank.
        if env.cluster != "slurm":
            return reason == requeue_signal.name
        if reason not in (requeue_signal.name, "SIGTERM"):
            return False
        # Pre-emption, scancel and Slurm's own requeue all send SIGTERM. The last two change the job's state first.
        with suppress(RunError):
            return slurm_job_states().get(env.job_id) == "RUNNING"
        return reason != "SIGTERM"
