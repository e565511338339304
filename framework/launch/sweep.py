"""A sweep's directory: which job belongs in which folder, and what is left to do."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from framework.config.job import Job
from framework.config.stored import reconcile
from framework.core.errors import EXIT_STATUS, ConfigError, require
from framework.core.git import git_state
from framework.distributed.signals import interruption
from framework.launch import forking, snapshot
from framework.launch.grid import MOST_JOBS, folder_name
from framework.rundir.directory import RunDir
from framework.rundir.sweep import NAME, Entry, SweepFile
from framework.terminal.console import console

CODE = ".code"
Submission = tuple[Job, dict[str, Any]]  # a job, and its swept values


def identity(settings: Mapping[str, Any]) -> str:
    return json.dumps(sorted(settings.items()), default=str)


def label(swept: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in swept.items()) or "(no swept values)"


def validate_all(submissions: Sequence[Submission], ranks: int | None = None) -> None:
    """In the process that the jobs will fork from, which this leaves warm."""
    with forking.without_collection():
        forking.stay_forkable()
        from framework.config.instantiate import validate
        from framework.launch.warm import warm

        for job, swept in submissions:
            try:
                validate(job, ranks)
            except ConfigError as error:
                raise ConfigError(f"In the job {label(swept)}: {error}") from error
            warm(job.settings)


class Sweep:
    """The caller holds the directory's lock."""

    def __init__(self, directory: Path, master: DictConfig, options: dict[str, Any]):
        self.directory, self.master, self.options = directory, master, options
        self.existed = (directory / NAME).exists()
        self.file = SweepFile.read(directory) if self.existed else SweepFile()
        self.asked: dict[str, Job] = {}  # by folder, the jobs of this command
        self.worked = False
        self.outside: Any = None  # a launcher other than ours
        self._numbers = {entry.name: number for number, entry in enumerate(self.file.jobs)}
        self._shown: set[str] = set()
        # The statuses that a job's folder may not show: it has an earlier failure, or the disk took no result.
        self._unfinished: dict[Path, str] = {}

    def _freeze_code(self) -> None:
        if snapshot.in_use():
            return
        root, folder = Path.cwd(), (self.directory / CODE).absolute()
        if not self.existed or self.options["code"] == "current" or not folder.exists():
            snapshot.take(root, folder)
            self.file.git = git_state(root)
        elif edited := snapshot.edited_since(root, folder):
            console.print(
                f"The jobs run the code as it was submitted, though {', '.join(edited[:3])} changed since. "
                "To use the code as it is now, add sweep.code=current."
            )
        snapshot.use(snapshot.Frozen(root, folder, self.file.git))

    def _place(self, submissions: Sequence[Submission]) -> list[Entry]:
        """A job is known by its config. If that has changed, it is known by its swept values."""
        by_config = {identity(entry.settings): entry for entry in self.file.jobs}
        identities = [identity(job.settings) for job, _ in submissions]
        claimed = {by_config[each].name for each in identities if each in by_config} | set(self.asked)
        by_values = {identity(entry.swept): entry for entry in self.file.jobs if entry.name not in claimed}
        taken = {name.lower() for name in self._numbers}
        entries = []
        for (job, swept), each in zip(submissions, identities):
            entry = by_config.get(each) or by_values.pop(identity(swept), None)
            if entry is None:
                entry = Entry(folder_name(swept, taken, each), swept, job.config, job.settings)
                taken.add(entry.name.lower())
                self._numbers[entry.name] = len(self.file.jobs)
                self.file.jobs.append(entry)
            by_config[each] = entry
            entries.append(entry)
        require(len(self.file.jobs) <= MOST_JOBS, f"A sweep can have at most {MOST_JOBS:,} jobs, and this has more.")
        return entries

    def submit(self, submissions: Sequence[Submission]) -> list[Job]:
        """Check every job, then run those that are not finished. Gives the job behind each submission."""
        entries = self._place(submissions)
        fresh = {
            entry.name: (entry, job, swept)
            for entry, (job, swept) in zip(entries, submissions)
            if entry.name not in self.asked
        }
        for entry, job, _ in fresh.values():
            job.directory, job.group = self.directory / entry.name, self.directory.resolve().name
            job.changes = reconcile(job.directory, job.settings)
            for line in (line for line in job.changes.lines if line not in self._shown):
                self._shown.add(line)
                console.print(line)
        todo = [(entry, job, swept) for entry, job, swept in fresh.values() if not job.changes.finished]
        if todo:
            if self.outside:
                self.outside.check([job for _, job, _ in todo])
            self._freeze_code()
            validate_all([(job, swept) for _, job, swept in todo], self.outside and self.outside.ranks)
        self.asked |= {name: job for name, (_, job, _) in fresh.items()}
        if interruption.reason:
            self._unfinished |= {job.directory: "interrupted" for _, job, _ in todo}
        elif todo:
            for entry, job, swept in fresh.values():
                entry.swept = entry.swept | swept
                if not job.changes.finished:
                    entry.config, entry.settings = job.config, job.settings
            self._run([(entry, job) for entry, job, _ in todo], len(fresh) - len(todo))
        return [self.asked[entry.name] for entry in entries]

    def _run(self, todo: list[tuple[Entry, Job]], finished: int) -> None:
        from framework.launch.pool import run_jobs
        from framework.launch.slots import Slots

        slots = None if self.outside else Slots([job for _, job in todo], self.options["jobs"])
        for entry, job in todo:
            # Threads change rounding, so a job keeps the number that it was first given.
            job.threads = entry.threads = entry.threads or (slots.threads(job) if slots else None)
        self.file.options = self.options | {"code": "frozen"}
        self.file.write(self.directory)
        self.worked = True
        parts = [f"{len(todo)} job{'s' * (len(todo) > 1)} to run", *([f"{slots.at_once} at a time"] if slots else [])]
        console.print(
            f"Sweep in {self.directory}: {', '.join(parts)}" + f"; {finished} already finished" * bool(finished)
        )
        numbered = [(self._numbers[entry.name], job) for entry, job in todo]
        if slots:
            statuses = {job.directory: "interrupted" for _, job in todo}
            statuses |= {each.directory: each.status for each in run_jobs(self.master, numbered, slots, self.options)}
            self._unfinished |= {key: each for key, each in statuses.items() if each in ("failed", "interrupted")}
        else:
            self.outside.run(numbered, self.options)

    def statuses(self) -> set[str]:
        results = (
            RunDir(job.directory).result_of_job()
            for job in self.asked.values()
            if job.directory not in self._unfinished
        )
        return {*self._unfinished.values(), *(result.status if result else "interrupted" for result in results)}

    def _report_is_stale(self) -> bool:
        """A kill may have come between the last job and the report."""
        written = [self.directory / name for name in ("summary.csv", "report.html")]
        if not all(path.exists() for path in written):
            return True
        since = min(path.stat().st_mtime_ns for path in written)
        return any(path.stat().st_mtime_ns > since for path in self.directory.glob("*/result.json"))

    def conclude(self) -> int:
        from framework.report import conclude

        if (self.directory / NAME).exists():
            conclude(self.directory, write=self.worked or self._report_is_stale())
        statuses = self.statuses()
        if "failed" in statuses:
            return EXIT_STATUS["failed"]
        if "interrupted" in statuses or (interruption.reason and self.file.search):
            console.print(f"Interrupted. To continue: python -m framework.run resume={self.directory}")
            return EXIT_STATUS["interrupted"]
        return 0

    def discard_if_unused(self) -> None:
        if not (self.directory / NAME).exists():
            shutil.rmtree(self.directory / CODE, ignore_errors=True)
