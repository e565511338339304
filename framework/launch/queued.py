"""Following a sweep's jobs through a cluster's queue, where they outlive the command that submitted them."""

import hashlib
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from framework.config.job import Job
from framework.core.errors import DamagedFileError, RunError, require
from framework.core.files import read_object, write_json
from framework.distributed.signals import interruption
from framework.launch import clusters, snapshot
from framework.launch.board import Board
from framework.launch.clusters import CLUSTERS
from framework.launch.failures import Failure
from framework.launch.sweep import identity
from framework.rundir.directory import RunDir
from framework.rundir.result import Result
from framework.terminal.console import console

_LARGEST_ARRAY = 1000  # Slurm's default limit
_TICK = 0.1  # seconds


@dataclass
class Ticket:
    cluster: str
    id: str
    settings: str  # a digest of those that the job was submitted with
    log: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[1-9]\d*(_\d+)?", self.id):  # it is given to scancel and kill
            raise ValueError(f"{self.id!r} is not a job's id")


def _digest(job: Job) -> str:
    return hashlib.sha256(identity(job.settings).encode()).hexdigest()[:16]


class Tickets(dict[str, Ticket]):
    """By folder, the jobs that are still in a queue."""

    def __init__(self, directory: Path):
        self.path = directory / ".submitit" / "tickets.json"
        try:
            stored = read_object(self.path) if self.path.exists() else {}
            tickets = {name: Ticket(**each) for name, each in stored.items()}
            for cluster in {ticket.cluster for ticket in tickets.values()}:
                mine = {ticket.id: name for name, ticket in tickets.items() if ticket.cluster == cluster}
                ended = CLUSTERS[cluster].ended(mine)
                self.update({name: tickets[name] for each, name in mine.items() if each not in ended})
        except (TypeError, KeyError, ValueError) as error:
            raise DamagedFileError(f"{self.path} is not a list of submitted jobs: {error}") from error

    def write(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        write_json(self.path, {name: asdict(ticket) for name, ticket in self.items()})

    def require_none_but_on(self, cluster: str | None) -> None:
        for other in {ticket.cluster for ticket in self.values()} - {cluster}:
            command = CLUSTERS[other].cancel_command([ticket.id for ticket in self.values()])
            require(False, f"Jobs of this sweep are still queued or running. Keep its launcher, or first: {command}")


class Queued:
    """Runs jobs for `hydra/launcher=slurm`, `submitit_slurm` and `submitit_local`."""

    def __init__(self, master: DictConfig, name: str, tickets: Tickets):
        self.master, self.name, self.cluster, self.tickets = master, name, CLUSTERS[name], tickets
        launcher: Any = OmegaConf.to_container(master.hydra.launcher, resolve=True)
        self.settings = {key: value for key, value in launcher.items() if key != "_target_"}
        tasks = self.settings["nodes"] * self.settings["tasks_per_node"]
        self.ranks = tasks if tasks > 1 else None

    def check(self, jobs: Sequence[Job]) -> None:
        clusters.check_settings(self.name, self.settings)
        for job in jobs:
            ranks, tasks = job.settings["ranks"], self.settings["tasks_per_node"]
            require(
                not self.ranks or ranks in (1, tasks),
                f"ranks={ranks}, but each task is a rank, and hydra.launcher.tasks_per_node is {tasks}.",
            )
            if ticket := self.tickets.get(job.directory.name):
                require(
                    ticket.settings == _digest(job),
                    f"{job.directory.name} is still queued or running with its earlier settings. "
                    f"Wait for it, or first: {self.cluster.cancel_command([ticket.id])}",
                )

    def run(self, jobs: Sequence[tuple[int, Job]], options: Mapping[str, Any]) -> None:
        named = {job.directory.name: (number, job) for number, job in jobs}
        retries = dict.fromkeys(named, options["retries"])
        waiting = [name for name in named if name not in self.tickets]
        if len(waiting) < len(named):
            console.print(f"Still queued or running, so not submitted again: {len(named) - len(waiting)}")
        # Slurm holds an array to sweep.jobs by itself, also when this command is gone.
        most = (self.name == "local" and options["jobs"]) or _LARGEST_ARRAY
        if self.name == "slurm" and options["jobs"]:
            self.settings["array_parallelism"] = options["jobs"]
        halted, began = False, time.monotonic()
        with closing(Board(len(jobs))) as board:
            while (active := {self.tickets[name].id: name for name in named if name in self.tickets}) or waiting:
                if interruption.reason and self.name == "slurm":
                    if active:
                        console.print(f"The jobs stay with Slurm. To stop them: {self.cluster.cancel_command(active)}")
                    return
                halted = halted or bool(interruption.reason)
                if halted:
                    waiting = []
                elif waiting and not (active and options["jobs"]):
                    self._submit([named[name] for name in waiting[:most]])
                    waiting = waiting[most:]
                    continue
                for each, state in self._look(active, halted).items():
                    name = active.pop(each)
                    job = named[name][1]
                    result = _result(job.directory, self.tickets.pop(name), state, halted)
                    again = result.status == "failed" and retries[name] > 0 and not halted
                    board.started(job.directory)
                    board.ended(result, job.settings, again)
                    if again:
                        retries[name] -= 1
                        waiting.append(name)
                    halted = halted or (result.status == "failed" and not again and options["fail_fast"])
                    self.tickets.write()
                if active:  # short jobs are noticed soon, and long ones do not burden the scheduler
                    _pause(min(self.cluster.patience, 1 + (time.monotonic() - began) / 20))

    def _submit(self, jobs: Sequence[tuple[int, Job]]) -> None:
        from framework.launch.task import Task

        for _, job in jobs:
            job.directory = job.directory.absolute()
            if (earlier := RunDir(job.directory).read_result()) and not earlier.finished:
                (job.directory / "result.json").unlink()  # it would pass for the result of this attempt
        hydra = OmegaConf.masked_copy(self.master, ["hydra"])
        tasks = [Task(hydra, job, number, snapshot.in_use()) for number, job in jobs]
        sent = clusters.submit(self.name, self.settings, tasks)
        for (_, job), each in zip(jobs, sent):
            self.tickets[job.directory.name] = Ticket(self.name, each.job_id, _digest(job), str(each.paths.folder))
        self.tickets.write()
        console.print(f"Submitted as {sent[0].job_id}" + f" to {sent[-1].job_id}" * (len(sent) > 1))

    def _look(self, ids: Mapping[str, str], stop: bool) -> dict[str, str]:
        try:
            if stop and ids:
                self.cluster.stop(ids)
            return self.cluster.ended(ids)
        except RunError as error:  # the jobs run on while the scheduler restarts
            console.print(f"{error} Trying again.")
            return {}


def _pause(seconds: float) -> None:
    before, until = interruption.reason, time.monotonic() + seconds
    while time.monotonic() < until and interruption.reason == before:
        time.sleep(_TICK)


def _result(directory: Path, ticket: Ticket, state: str, stopped: bool) -> Result:
    """A job that was killed could not write down how it ended."""
    result = RunDir(directory).read_result()
    if result and (result.status != "interrupted" or state in clusters.CLEAN_ENDS + clusters.CUT_SHORT):
        return result
    status = "interrupted" if stopped or state in clusters.CUT_SHORT else "failed"
    reason = f"Job {ticket.id} left no result ({state}). Its output is in {ticket.log}"
    Failure(status, reason).record(directory)
    return RunDir(directory).read_result() or Result(directory, status, reason=reason)
