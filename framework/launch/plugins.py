"""Working with Hydra's own sweepers and launchers.

Whichever are chosen, the sweep checks, names and records the jobs. A sweeper only proposes them, and
another launcher only decides where they run.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from framework.config.job import Job
from framework.config.stored import reconcile
from framework.core.errors import RunError, require
from framework.core.objective import Objective
from framework.distributed.signals import interruption
from framework.launch import forking, snapshot
from framework.launch.failures import Failure
from framework.launch.sweep import CODE, Submission, Sweep
from framework.records.result import Result
from framework.records.sweep import SweepFile, score
from framework.records.terminal import console

OURS = "hydra_plugins.framework_launcher.ForkLauncher"


class _Halt(BaseException):
    """Ends a search from inside its sweeper, which would take an Exception for a failed trial."""


@dataclass
class _Search:
    """Passed to the sweeper as its task function, which is how a launcher gets at it."""

    sweep: Sweep
    compose: Callable[[Sequence[str]], Submission]

    def __call__(self, config: DictConfig) -> None:
        raise RunError("This sweeper runs jobs without a launcher, which is not supported.")


class SweepLauncher(Launcher):
    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        require(isinstance(task_function, _Search), "hydra/launcher=fork serves only python -m framework.run.")
        self.search: _Search = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        sweep = self.search.sweep
        jobs = sweep.submit([self.search.compose(lines) for lines in job_overrides])
        returns = []
        for lines, job in zip(job_overrides, jobs):
            result = Result.read(job.directory)
            if interruption.reason or result is None or result.status == "interrupted":
                raise _Halt
            if result.status == "failed" and sweep.options["fail_fast"]:
                raise _Halt
            value = score(result, job.settings)[1] if result.finished else None
            returned = JobReturn(list(lines), working_dir=str(job.directory))
            returned.status = JobStatus.FAILED if value is None else JobStatus.COMPLETED
            returned.return_value = (
                RunError(result.reason or "The objective is not a number.") if value is None else value
            )
            returns.append(returned)
        return returns


def search(sweep: Sweep, compose: Callable[[Sequence[str]], Submission], loader: Any, callbacks: Callbacks) -> None:
    config = copy.deepcopy(sweep.master)
    sweeper = config.hydra.sweeper
    with open_dict(config):
        config.hydra.launcher = OmegaConf.create({"_target_": OURS})
    if "optuna" in sweeper._target_:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sweeper.direction = {"min": "minimize", "max": "maximize"}[str(Objective(**config.objective).direction)]
        sweeper.max_failure_rate = 1.0
        if sweeper.sampler.get("seed", 0) is None:  # so that the same command makes the same choices
            sweeper.sampler.seed = sweep.options["seed"]
    context = HydraContext(config_loader=loader, callbacks=callbacks)
    try:
        plugin = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=_Search(sweep, compose), config=config
        )
        plugin.sweep(arguments=list(config.hydra.overrides.task))
    except _Halt:
        pass
    except Exception:
        if sweep.statuses() != {"failed"}:  # with no trial to call the best, a sweeper raises
            raise


def choose_launcher(sweep: Sweep) -> None:
    launcher = sweep.master.hydra.launcher
    ours = launcher._target_ == OURS
    sweep.file.launcher = {} if ours else OmegaConf.to_container(launcher, enum_to_str=True)  # type: ignore[assignment]
    sweep.outside = None if ours else _Outside(sweep.master, sweep.directory)


@dataclass
class _Placed:
    """Stands in for Hydra's config loader. The jobs are composed already, so it need only name their folders."""

    def load_sweep_config(self, master: DictConfig, overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master)
        with read_write(config):
            config.hydra.sweep.subdir = overrides[0].partition("=")[2]
        return config


@dataclass
class _Submitted:
    """The task function that another launcher calls, perhaps on another machine."""

    directory: Path
    root: Path

    def __call__(self, _: DictConfig) -> None:
        from framework.launch.slurm import as_task

        hydra = HydraConfig.get()
        file = SweepFile.read(self.directory)
        number, entry = next((n, entry) for n, entry in enumerate(file.jobs) if entry.name == hydra.sweep.subdir)
        job = Job(entry.config, directory=self.directory / entry.name, group=self.directory.name)
        job.changes = reconcile(job.directory, job.settings)
        if job.changes.finished:
            return
        snapshot.use(snapshot.Frozen(self.root, self.directory / CODE, file.git))
        master = OmegaConf.create({"hydra": hydra})
        with read_write(master.hydra):
            master.hydra.callbacks, master.hydra.job.chdir, master.hydra.output_subdir = (
                {},
                False,
                None,
            )  # already seen to
        with forking.without_collection():
            from framework.launch.pool import carry_out
        as_task(lambda: carry_out(master, job, number))


class _Outside:
    def __init__(self, master: DictConfig, directory: Path):
        self.master, self.directory = master, directory.absolute()

    def run(self, jobs: Sequence[tuple[int, Job]], options: Mapping[str, Any]) -> None:
        config = OmegaConf.masked_copy(self.master, ["hydra"])
        context = HydraContext(config_loader=_Placed(), callbacks=Callbacks(config))  # type: ignore[arg-type]
        task = _Submitted(self.directory, Path.cwd())
        for _ in range(options["retries"] + 1):
            launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
            cause = "The job ended without a result."
            try:
                with interruption.at_once():
                    returns = launcher.launch([[f"job={job.directory.name}"] for _, job in jobs], jobs[0][0])
                errors = [each._return_value for each in returns if each.status == JobStatus.FAILED]
                cause = Failure.of(errors[0]).reason if errors else cause
            except KeyboardInterrupt:
                return
            except Exception as error:
                cause = Failure.of(error).reason
            for _, job in jobs:
                if Result.read(job.directory) is None:
                    Failure("failed", cause).record(job.directory)
            results = [(Result.read(job.directory), (number, job)) for number, job in jobs]
            jobs = [pair for result, pair in results if result and result.status == "failed"]
            if not jobs:
                return
            console.print(f"Failed: {', '.join(job.directory.name for _, job in jobs)}", style="red")
