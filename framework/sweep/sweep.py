"""A sweep and its directory: which job belongs in which folder, what is left to run, and how the sweep ended."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from framework.config.job import Job
from framework.config.schema import SweepOptions
from framework.config.stored import reconcile
from framework.core.errors import EXIT_STATUS, ConfigError, require
from framework.core.git import git_state
from framework.distributed.signals import interruption
from framework.launch import frozen_code
from framework.launch.failure import Failure
from framework.launch.launcher import Launcher
from framework.launch.plugin import PluginLauncher
from framework.launch.slurm import SlurmLauncher, read_tickets
from framework.rundir.directory import RunDir, SweepDir
from framework.rundir.result import Result
from framework.rundir.sweep import Entry, SweepFile, fingerprint
from framework.sweep.jobs import folder_name, require_few_enough, validate_all
from framework.sweep.scheduler import SweepProgress, SweepScheduler
from framework.terminal.console import console

FORK_LAUNCHER = "hydra_plugins.framework_launcher.ForkLauncher"
_SUBMITIT_CLUSTERS = {
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher": "slurm",
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher": "local",
}


class Sweep:
    """One command's work on a sweep. A grid calls `assign_folders` and `run` once, and a search for each batch.

    The caller holds the directory's lock. `search` is the command's overrides, if a sweeper chooses the jobs.
    """

    def __init__(self, directory: SweepDir, master: DictConfig, options: SweepOptions, search: list[str] | None):
        self.directory = directory
        self.master = master
        self.options = options
        self.existed = directory.exists()  # whether an earlier command has submitted jobs here
        self.jobs: dict[str, Job] = {}  # those that this command has asked for, by name
        self._file = SweepFile.read(directory.path) if self.existed else SweepFile()
        if search is not None:
            self._file.search = search
        self._numbers = {entry.name: number for number, entry in enumerate(self._file.jobs)}
        self._shown_changes: set[str] = set()
        self._ran_jobs = False
        self._results: dict[str, Result] = {}  # how this command saw each job end, by name
        self._other_launcher = self._choose_other_launcher()

    def _choose_other_launcher(self) -> SlurmLauncher | PluginLauncher | None:
        """Make the launcher that `hydra.launcher` names, or None for the default, which is made for each batch."""
        target = self.master.hydra.launcher["_target_"]
        settings: Any = OmegaConf.to_container(self.master.hydra.launcher, enum_to_str=True)
        self._file.launcher = {} if target == FORK_LAUNCHER else settings
        if cluster := _SUBMITIT_CLUSTERS.get(target):
            return SlurmLauncher(self.master, self.directory, cluster, self.options.jobs)
        read_tickets(self.directory, None)  # This refuses to go on while a cluster still has jobs of the sweep.
        if target == FORK_LAUNCHER:
            return None
        require(
            not self.options.fail_fast, "sweep.fail_fast cannot work with this launcher, which cannot stop its jobs."
        )
        require(
            self.options.jobs is None,
            "sweep.jobs has no effect on this launcher. Use its own setting, such as hydra.launcher.n_jobs.",
        )
        return PluginLauncher(self.master)

    def assign_folders(self, jobs: Sequence[Job]) -> None:
        """Give each job its directory. A stored job is known by its config, or if that has changed by its swept values.

        Jobs with the same config share a directory.
        """
        fingerprints = [fingerprint(job.settings) for job in jobs]
        by_config = {fingerprint(entry.settings): entry.name for entry in self._file.jobs}
        claimed = {by_config[each] for each in fingerprints if each in by_config} | set(self.jobs)
        by_values = {fingerprint(entry.swept): entry.name for entry in self._file.jobs if entry.name not in claimed}
        taken = {name.lower() for name in self._numbers}
        for job, config in zip(jobs, fingerprints):
            name = by_config.get(config) or by_values.pop(fingerprint(job.swept), None)
            if name is None:
                name = folder_name(job.swept, taken, config)
                taken.add(name.lower())
                self._numbers[name] = len(self._file.jobs)
                self._file.jobs.append(Entry(name, job.swept, job.config, job.settings))
            by_config[config] = name
            job.directory = self.directory.path / name
            job.group = self.directory.path.resolve().name
            job.number = self._numbers[name]
        require_few_enough(len(self._file.jobs))

    def run(self, jobs: Sequence[Job]) -> None:
        """Run those of the jobs that are not finished. If one is invalid, raise `ConfigError` and start none."""
        new = {job.name: job for job in jobs if job.name not in self.jobs}
        for job in new.values():
            job.changes = reconcile(job.directory, job.settings)
            for line in job.changes.lines:
                if line not in self._shown_changes:
                    self._shown_changes.add(line)
                    console.print(line)
        to_run = [job for job in new.values() if not job.changes.finished]
        if to_run:
            self._check(to_run)
        self.jobs |= new
        # A job that never gets to start counts as interrupted.
        self._results |= {job.name: Result(job.directory, "interrupted") for job in to_run}
        if not to_run or interruption.reason:
            return
        for job in new.values():
            entry = self._entry(job)
            entry.swept = entry.swept | job.swept
            if not job.changes.finished:
                entry.config = job.config
                entry.settings = job.settings
        self._schedule(to_run, already_finished=len(new) - len(to_run))

    def add_refused(self, job: Job, refusal: ConfigError) -> None:
        """Keep a job that `run` refused in the sweep, as one that has failed."""
        Failure.of(refusal).record(job.directory)
        self.jobs[job.name] = job
        self._file.write(self.directory.path)

    def _check(self, jobs: Sequence[Job]) -> None:
        ranks = None
        if isinstance(self._other_launcher, SlurmLauncher):
            self._other_launcher.check(jobs)
            ranks = self._other_launcher.ranks
        if not frozen_code.in_use():  # Validation imports the user's code, so it must be frozen by then.
            self._freeze_code()
        validate_all(jobs, ranks)

    def _freeze_code(self) -> None:
        root = Path.cwd()
        copies = self.directory.code.absolute()
        if not self.existed or self.options.code == "current" or not copies.exists():
            frozen_code.copy_code(root, copies)
            self._file.git = git_state(root)
        elif edited := frozen_code.edited_files(root, copies):
            console.print(
                f"The jobs run the code as it was submitted, though {', '.join(edited[:3])} changed since. "
                "To use the code as it is now, add sweep.code=current."
            )
        frozen_code.use(frozen_code.FrozenCode(root, copies, self._file.git))

    def _entry(self, job: Job) -> Entry:
        return self._file.jobs[self._numbers[job.name]]

    def _schedule(self, jobs: list[Job], already_finished: int) -> None:
        """Write sweep.json, and take the jobs to their ends."""
        from framework.launch.local import LocalLauncher  # This loads torch, which a finished sweep never needs.

        plan = f"{len(jobs)} jobs to run" if len(jobs) > 1 else "1 job to run"
        launcher: Launcher | None = self._other_launcher
        if launcher is None:
            launcher = LocalLauncher(self.master, jobs, self.options.jobs)
            plan += f", {launcher.at_once} at a time"
            for job in jobs:  # Threads change rounding, so a job keeps the number that it was first given.
                self._entry(job).threads = self._entry(job).threads or launcher.threads(job)
        if already_finished:
            plan += f"; {already_finished} already finished"
        self._file.options = asdict(self.options) | {"code": "frozen"}
        self._file.write(self.directory.path)
        self._ran_jobs = True
        console.print(f"Sweep in {self.directory.path}: {plan}")

        progress = SweepProgress(
            table=isinstance(launcher, LocalLauncher), only_retries=isinstance(launcher, PluginLauncher)
        )
        with closing(progress):
            scheduler = SweepScheduler(launcher, progress, self.options.retries, self.options.fail_fast)
            for job in jobs:
                job.threads = self._entry(job).threads
                scheduler.submit(job)
            scheduler.run()
        self._results |= scheduler.results
        for name in scheduler.running:  # These were left with a cluster, so only their folders know more.
            del self._results[name]

    def outcome(self, job: Job) -> Result:
        """Say how a job has ended, as `RunDir.outcome` does, unless this command saw it end unfinished.

        The folder of such a job may still hold an earlier failure, or have no result because the disk is full.
        """
        seen = self._results.get(job.name)
        return seen if seen and not seen.finished else RunDir(job.directory).outcome()

    def conclude(self) -> int:
        """Print the ranking, bring the summary and the report up to date, and return the exit status."""
        from framework.report import conclude

        if self.directory.exists():
            conclude(self.directory.path, write=self._ran_jobs or self.directory.report_is_stale())
        unfinished = {result.status for result in map(self.outcome, self.jobs.values()) if not result.finished}
        if unfinished & {"failed", "damaged"}:
            return EXIT_STATUS["failed"]
        if unfinished or (interruption.reason and self._file.search):
            console.print(f"Interrupted. To continue: python -m framework.run resume={self.directory.path}")
            return EXIT_STATUS["interrupted"]
        return 0

    def close(self) -> None:
        """Delete the copied code if no job was ever submitted."""
        if not self.directory.exists():
            shutil.rmtree(self.directory.code, ignore_errors=True)
