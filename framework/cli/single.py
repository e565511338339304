"""The command for a single run. torch is loaded only once it is clear that there is work to do."""

import os
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from framework.cli.directories import choose_directory, create_directory
from framework.config.job import Job, compose_job
from framework.config.loader import ConfigLoader
from framework.config.overrides import parse, value_of
from framework.config.stored import reconcile, run_directory
from framework.config.tree import COMMAND_LINE
from framework.core.errors import require
from framework.launch.failure import Failure
from framework.launch.processes import preload, stay_forkable, without_collection
from framework.rundir.directory import RunDir, checkpoint_step
from framework.rundir.result import Result
from framework.terminal.console import console, errors, summary


def is_rank0() -> bool:
    """Whether this process is alone, or the first of those that torchrun or a cluster has started."""
    return os.environ.get("RANK", "0") == "0"


def run_single(loader: ConfigLoader, master: DictConfig, overrides: Sequence[str]) -> int | Failure:
    """Start or continue the run that the overrides describe. Return the exit status, or what went wrong."""
    job = compose_job(loader, master, overrides)
    parsed = [parse(line) for line in overrides]
    require(value_of(parsed, "hydra.sweep.dir") is None, "hydra.sweep.dir is for -m. A single run takes hydra.run.dir.")
    job.directory, is_new = choose_directory(master, "run")
    if job.command["resume"] is not None:
        resumed = Path(str(job.command["resume"]))
        directory = run_directory(resumed)
        require(
            not value_of(parsed, "hydra.run.dir") or job.directory.resolve() == directory.resolve(),
            "resume continues a run where it is. To go on elsewhere, copy its directory first.",
        )
        job.directory = directory
        job.rewind = None if resumed == directory else checkpoint_step(resumed)
        is_new = False
    if not is_new:
        RunDir(job.directory).require_usable()
        job.changes = reconcile(job.directory, job.settings, rewinding=job.rewind is not None)
        if job.changes.lines and is_rank0():
            console.print("\n".join(job.changes.lines))
        if job.changes.finished:
            _show_finished(job, job.changes.finished)
            return 0
    return _start(job, master, is_new)


def _show_finished(job: Job, result: Result) -> None:
    message = "Already finished, so nothing was done."
    if job.changes.lines:
        from framework.config.instantiate import validate

        validate(job)  # One of the changes could be a misspelt key.
        message += " The changes were not stored."
    if is_rank0():
        console.print(message)
        console.print(summary(result))


def _start(job: Job, master: DictConfig, is_new: bool) -> int | Failure:
    with without_collection():
        from framework.config.instantiate import validate
        from framework.launch.execute import execute, launched_ranks

    launched = launched_ranks()
    ranks = job.settings["ranks"]
    starts_ranks = not launched and ranks != 1
    if launched and job.origins.get("ranks") == COMMAND_LINE:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", launched))
        require(ranks in (1, here), f"ranks={ranks}, but the launcher has started {here} on this machine.")
    if starts_ranks:
        stay_forkable()
    validate(job, launched)
    if job.settings["mode"] != "train" and not job.settings.get("source") and is_rank0():
        errors.print(
            "Warning: No source is set, so this uses the model as it is made. Add source=DIR for a run's weights.",
            style="yellow",
        )
    if job.command["dry_run"]:
        from framework.cli.dry_run import dry_run

        dry_run({str(job.settings["experiment"]): job})
        return 0
    if starts_ranks:
        preload(job.settings)

    existed = job.directory.exists() and not is_new
    if is_new:
        job.directory = _create_on_rank0(job) if launched and launched > 1 else create_directory(job.directory)
    outcome = execute(job, master)
    if isinstance(outcome, Failure) and not existed and not launched:
        RunDir(job.directory).remove_if_unused()
    return outcome


def _create_on_rank0(job: Job) -> Path:
    """Give all ranks rank 0's new directory. Each has read the clock for itself, so their names may differ."""
    from framework.distributed.world import World, choose_device, connect
    from framework.parallel import DDP

    values = job.values()
    device = choose_device(str(values["device"]))
    timeout = DDP(timeout=values["parallel"].get("timeout", DDP.timeout)).seconds
    connect(device, timeout)
    return World(device, timeout).broadcast_from_rank0(lambda: create_directory(job.directory))
