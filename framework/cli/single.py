"""The command for one run."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from framework.cli import directories
from framework.config.job import Job, compose_job
from framework.config.loader import ConfigLoader
from framework.config.overrides import parse, value_of
from framework.config.stored import reconcile, run_directory
from framework.config.tree import COMMAND_LINE
from framework.core.errors import require
from framework.launch import forking, hydra_job
from framework.launch.failures import Failure
from framework.rundir.directory import RunDir
from framework.terminal.console import console, errors, summary


def run(loader: ConfigLoader, master: DictConfig, lines: Sequence[str]) -> int | Failure:
    job = compose_job(loader, master, lines)
    given = [parse(line) for line in lines]
    require(value_of(given, "hydra.sweep.dir") is None, "hydra.sweep.dir is for -m. A single run takes hydra.run.dir.")
    job.directory, new = directories.choose(master.hydra.run)
    if job.command["resume"] is not None:
        resumed = Path(str(job.command["resume"]))
        elsewhere = value_of(given, "hydra.run.dir") and job.directory.resolve() != run_directory(resumed).resolve()
        require(not elsewhere, "resume continues a run where it is. To go on elsewhere, copy its directory first.")
        job.directory, new = run_directory(resumed), False
        if resumed != job.directory and (named := re.fullmatch(r"step-(\d+)", resumed.name)):
            job.rewind = int(named[1])
    leader = os.environ.get("RANK", "0") == "0"
    if not new:
        RunDir(job.directory).require_usable()
        job.changes = reconcile(job.directory, job.settings, rewinding=job.rewind is not None)
        for line in job.changes.lines if leader else ():
            console.print(line)
        if finished := job.changes.finished:
            if job.changes.lines:  # they could hide a misspelt key
                from framework.config.instantiate import validate

                validate(job)
            if leader:
                console.print(
                    "Already finished, so nothing was done." + " The changes were not stored." * bool(job.changes.lines)
                )
                console.print(summary(finished))
            return 0
    return _start(master, job, new)


def _start(master: DictConfig, job: Job, new: bool) -> int | Failure:
    with forking.without_collection():
        from framework.config.instantiate import validate
        from framework.launch.execute import execute, launched_ranks

    outer, ranks = launched_ranks(), job.settings["ranks"]
    if outer and job.origins.get("ranks") == COMMAND_LINE:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", outer))
        require(ranks in (1, here), f"ranks={ranks}, but the launcher has started {here} on this machine.")
    if not outer and ranks != 1:
        forking.stay_forkable()
    validate(job, outer)
    if job.settings["mode"] != "train" and not job.settings.get("source") and os.environ.get("RANK", "0") == "0":
        errors.print(
            "Warning: No source is set, so this uses the model as it is made. Add source=DIR for a run's weights.",
            style="yellow",
        )
    if job.command["dry_run"]:
        from framework.cli.dry_run import dry_run

        return dry_run({str(job.settings["experiment"]): job})
    if not outer and ranks != 1:
        from framework.launch.warm import warm

        warm(job.settings)
    if new:
        job.directory = _claim_together(job) if outer and outer > 1 else directories.claim(job.directory, new)
    existed = job.directory.exists() and not new
    outcome = hydra_job.around(master, job, None, execute)
    if isinstance(outcome, Failure) and not existed and not outer:
        directories.remove_if_unused(job.directory)
    return outcome


def _claim_together(job: Job) -> Path:
    """Each rank has read the clock for itself, so the leader's name for the directory is the one used."""
    from framework.distributed.world import World, choose_device, connect
    from framework.parallel import DDP

    device = choose_device(str(job.values()["device"]))
    timeout = DDP(timeout=job.values()["parallel"].get("timeout", DDP.timeout)).seconds
    connect(device, timeout)
    return World(device, timeout).broadcast_from_rank0(lambda: directories.claim(job.directory, True))
