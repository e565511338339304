"""Running a sweep's jobs through submitit, in a queue where they outlive the command that submitted them."""

import dataclasses
import pickle
import re
import signal
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from hydra import version
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from framework.config.job import Job
from framework.config.stored import reconcile
from framework.core.errors import EXIT_STATUS, ConfigError, DamagedFileError, RunError, require
from framework.core.files import read_json_object, write_json
from framework.distributed.memory import allow_allocator_tuning
from framework.distributed.signals import interruption
from framework.launch import frozen_code
from framework.launch.clusters import CLEAN_ENDS, CLUSTERS, CUT_SHORT, join_tasks, slurm_job_states
from framework.launch.failure import Failure
from framework.launch.processes import exit_at_once, stay_forkable, without_collection
from framework.rundir.directory import RunDir, SweepDir
from framework.rundir.result import Result
from framework.rundir.sweep import fingerprint
from framework.terminal.console import console

if TYPE_CHECKING:
    import submitit

_LARGEST_ARRAY = 1000  # Slurm's default limit
_SLEEP_SECONDS = 0.1  # how soon a wait notices Ctrl-C
_GRACE_SECONDS = 1  # how long another rank has to say why it failed


@dataclass
class Ticket:
    """The record of a submitted job, by which a later command finds it in the queue."""

    cluster: str  # a key of CLUSTERS
    id: str
    settings: str  # a digest of the settings that the job was submitted with
    log: str  # the folder with the job's output

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[1-9]\d*(_\d+)?", self.id):  # The id is given to scancel and kill.
            raise ValueError(f"{self.id!r} is not a job's id")


def read_tickets(sweep: SweepDir, cluster: str | None) -> dict[str, Ticket]:
    """Return the tickets of the sweep's jobs that are still queued or running, by name.

    Refuse to go on if some are not on `cluster`, which is the one that this command uses, or None.
    """
    tickets: dict[str, Ticket] = {}
    try:
        content = read_json_object(sweep.tickets) if sweep.tickets.exists() else {}
        stored = {folder: Ticket(**fields) for folder, fields in content.items()}
        for name in {ticket.cluster for ticket in stored.values()}:
            there = {folder: ticket for folder, ticket in stored.items() if ticket.cluster == name}
            ended = CLUSTERS[name].ended([ticket.id for ticket in there.values()])
            tickets |= {folder: ticket for folder, ticket in there.items() if ticket.id not in ended}
    except (TypeError, KeyError, ValueError) as error:
        raise DamagedFileError(f"{sweep.tickets} is not a list of submitted jobs: {error}") from error
    if elsewhere := [ticket for ticket in tickets.values() if ticket.cluster != cluster]:
        command = CLUSTERS[elsewhere[0].cluster].cancel_command([ticket.id for ticket in elsewhere])
        raise ConfigError(f"Jobs of this sweep are still queued or running. Keep its launcher, or first: {command}")
    return tickets


class SlurmLauncher:
    """The `Launcher` for `hydra/launcher=slurm`, `submitit_slurm` and `submitit_local`.

    `cluster` is a key of `CLUSTERS`, and `at_once` is the most jobs that may run at once, or None for no limit.
    """

    def __init__(self, master: DictConfig, sweep: SweepDir, cluster: str, at_once: int | None):
        self._master = master
        self._sweep = sweep
        self._cluster_name = cluster
        self._cluster = CLUSTERS[cluster]
        self._at_once = at_once
        self._tickets = read_tickets(sweep, cluster)  # These include jobs that an earlier command submitted.
        self._running: dict[str, Job] = {}
        self._stopping: set[str] = set()
        self._busy_since = 0.0
        self._next_poll = 0.0

        node: Any = OmegaConf.to_container(master.hydra.launcher, resolve=True)
        self._settings = {key: value for key, value in node.items() if key != "_target_"}
        if cluster == "slurm" and at_once:  # Slurm then keeps to the limit by itself, also when this command is gone.
            self._settings["array_parallelism"] = at_once

    @property
    def ranks(self) -> int | None:
        """The number of ranks of every job, if the cluster starts them as tasks. Otherwise a job starts its own."""
        tasks = self._settings["nodes"] * self._settings["tasks_per_node"]
        return tasks if tasks > 1 else None

    def check(self, jobs: Sequence[Job]) -> None:
        """Refuse settings of the launcher that cannot work, and jobs that contradict them or their own tickets."""
        self._cluster.check_settings(self._settings)
        tasks = self._settings["tasks_per_node"]
        for job in jobs:
            ranks = job.settings["ranks"]
            require(
                not self.ranks or ranks in (1, tasks),
                f"ranks={ranks}, but each task is a rank, and hydra.launcher.tasks_per_node is {tasks}.",
            )
            if ticket := self._tickets.get(job.name):
                require(
                    ticket.settings == _digest(job),
                    f"{job.name} is still queued or running with its earlier settings. "
                    f"Wait for it, or first: {self._cluster.cancel_command([ticket.id])}",
                )

    def start(self, waiting: Iterable[Job]) -> list[Job]:
        """Submit jobs as arrays. A job that an earlier command left in the queue is followed, and not submitted."""
        if not self._running:
            self._busy_since = time.monotonic()
        jobs = list(waiting)
        started = [job for job in jobs if job.name in self._tickets]
        new = [job for job in jobs if job.name not in self._tickets]
        if started:
            console.print(f"Still queued or running, so not submitted again: {len(started)}")
        size = self._at_once if self._at_once and self._cluster_name == "local" else _LARGEST_ARRAY
        # A limit holds within one array, so with a limit the next array waits until the last has ended.
        while new and not interruption.reason and not (self._at_once and (started or self._running)):
            self._submit(new[:size])
            started += new[:size]
            new = new[size:]
        self._running |= {job.name: job for job in started}
        return started

    def poll(self) -> list[Result]:
        while time.monotonic() < self._next_poll:
            if interruption.reason and self._cluster_name == "slurm":  # Ctrl-C must not wait out the long interval.
                return []
            time.sleep(_SLEEP_SECONDS)
        folders = {self._tickets[folder].id: folder for folder in self._running}
        try:
            if self._stopping:  # The request is repeated, because a job that is still starting may miss it.
                self._cluster.stop([self._tickets[folder].id for folder in self._stopping])
            ended = self._cluster.ended(folders)
        except RunError as error:  # The jobs run on while Slurm's controller restarts.
            console.print(f"{error} Trying again.")
            ended = {}
        results = [self._record_end(folders[job_id], state) for job_id, state in ended.items()]
        if results:
            self._write_tickets()
        # Short jobs are noticed soon, and long ones do not burden Slurm.
        now = time.monotonic()
        self._next_poll = now + min(self._cluster.longest_wait, 1 + (now - self._busy_since) / 20)
        return results

    def stop(self, jobs: Collection[Job]) -> None:
        self._stopping.update(job.name for job in jobs)
        self._next_poll = 0.0

    def detach(self) -> bool:
        if self._cluster_name != "slurm":
            return False
        if ids := [self._tickets[folder].id for folder in self._running]:
            console.print(f"The jobs stay with Slurm. To stop them: {self._cluster.cancel_command(ids)}")
        return True

    def _submit(self, jobs: Sequence[Job]) -> None:
        """Submit one array. Hydra's own submitit launcher is not used for that, because it hides the jobs' ids."""
        import submitit

        master = OmegaConf.masked_copy(self._master, ["hydra"])
        tasks = []
        for job in jobs:
            run = RunDir(job.directory.absolute())
            if (earlier := run.read_result()) and not earlier.finished:
                run.result.unlink()  # It would pass for the result of this attempt.
            tasks.append(SlurmTask(replace(job, directory=run.path), master, frozen_code.in_use()))
        executor = self._make_executor()
        # Ctrl-C must not end sbatch before it has named the job, nor a local job before it has saved.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            sent = executor.submit_array(tasks)
        except submitit.core.utils.FailedJobError as error:
            raise RunError(f"The jobs were not accepted: {error}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        for job, submitted in zip(jobs, sent):
            ticket = Ticket(self._cluster_name, submitted.job_id, _digest(job), str(submitted.paths.folder))
            self._tickets[job.name] = ticket
        self._write_tickets()
        self._next_poll = 0.0
        ids = f"{sent[0].job_id} to {sent[-1].job_id}" if len(sent) > 1 else sent[0].job_id
        console.print(f"Submitted as {ids}")

    def _make_executor(self) -> "submitit.AutoExecutor":
        import submitit
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

        # submitit wants the cluster's name in front of each setting that not all clusters have.
        common = {field.name for field in dataclasses.fields(BaseQueueConf)}
        parameters = {
            key if key in common else f"{self._cluster_name}_{key}": value for key, value in self._settings.items()
        }
        for_constructor = {key: parameters.pop(key) for key in ["slurm_max_num_timeout"] if key in parameters}
        executor = submitit.AutoExecutor(parameters.pop("submitit_folder"), self._cluster_name, **for_constructor)
        # Ranks on GPUs do not notice that one of them is gone, so srun must end them.
        executor.update_parameters(**parameters, slurm_srun_args=["--wait=60"])
        return executor

    def _record_end(self, folder: str, state: str) -> Result:
        job = self._running.pop(folder)
        ticket = self._tickets.pop(folder)
        status = "interrupted" if folder in self._stopping or state in CUT_SHORT else "failed"
        self._stopping.discard(folder)
        # If the job crashed, a result that says `interrupted` dates from before it was requeued.
        fitting = ["failed", "interrupted"] if state in CLEAN_ENDS + CUT_SHORT else ["failed"]
        reason = f"Job {ticket.id} left no result ({state}). Its output is in {ticket.log}"
        return RunDir(job.directory).record_ending(status, reason, unless=fitting)

    def _write_tickets(self) -> None:
        self._sweep.tickets.parent.mkdir(exist_ok=True)
        write_json(self._sweep.tickets, {folder: asdict(ticket) for folder, ticket in self._tickets.items()})


def _digest(job: Job) -> str:
    return fingerprint(job.settings)[:16]


@dataclass
class SlurmTask:
    """What submitit calls in each process of a job. Slurm calls such a process a task, and a job may have several.

    It travels as a pickle, so the batch script holds none of the job's values.
    """

    job: Job
    master: DictConfig
    code: frozen_code.FrozenCode | None

    def checkpoint(self) -> "submitit.helpers.DelayedSubmission":
        """Tell submitit what to requeue. That is the same task, because all progress is in the job's directory."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)

    def __call__(self) -> None:
        """Run the job, and have it requeued if the cluster interrupted it."""
        import submitit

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
            except submitit.core.utils.UncompletedJobError as error:
                console.print(str(error))

    def _execute(self, env: "submitit.JobEnvironment") -> int | Failure:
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

    def _report(self, failure: Failure, env: "submitit.JobEnvironment") -> None:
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

    def _was_preempted(self, env: "submitit.JobEnvironment", requeue_signal: signal.Signals) -> bool:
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
