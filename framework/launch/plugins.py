"""Working with Hydra's own sweepers and launchers.

Whichever are chosen, the sweep checks, names and records the jobs. A sweeper only proposes them, and
another launcher only decides where they run.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from framework.config.job import Job
from framework.config.loader import ConfigLoader
from framework.core.errors import ConfigError, RunError, require
from framework.distributed.signals import interruption
from framework.launch.failures import Failure
from framework.launch.sweep import Submission, Sweep
from framework.rundir.directory import RunDir
from framework.rundir.sweep import score
from framework.terminal.console import console

OURS = "hydra_plugins.framework_launcher.ForkLauncher"
_SUBMITIT = {
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher": "slurm",
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher": "local",
}


def choose_launcher(sweep: Sweep) -> None:
    from framework.launch.delegated import Delegated
    from framework.launch.queued import Queued, Tickets

    launcher = sweep.master.hydra.launcher
    cluster, tickets = _SUBMITIT.get(launcher._target_), Tickets(sweep.directory)
    tickets.require_none_but_on(cluster)
    if launcher._target_ == OURS:
        sweep.file.launcher = {}
        return
    sweep.file.launcher = OmegaConf.to_container(launcher, enum_to_str=True)  # type: ignore[assignment]
    sweep.outside = Queued(sweep.master, cluster, tickets) if cluster else Delegated(sweep.master, sweep.options)


class _Halt(BaseException):
    """Ends a search from inside its sweeper, which would take an Exception for a failed trial."""


class _FailedTrial(Exception):
    """A sweeper raises this when it has seen more of them than it allows."""


@dataclass
class _Search:
    """Passed to the sweeper as its task function, which is how a launcher gets at it."""

    sweep: Sweep
    compose: Callable[[Sequence[str]], Submission]
    scored: bool = False

    def __call__(self, config: DictConfig) -> None:
        raise RunError("This sweeper runs jobs without a launcher, which is not supported.")

    def run(self, trials: Sequence[Sequence[str]]) -> list[Job]:
        """A trial with invalid values is a failed one. If none so far was valid, the command is what is wrong."""
        sweep, submissions = self.sweep, [self.compose(lines) for lines in trials]
        jobs, refused = [], []
        try:
            return sweep.submit(submissions)
        except ConfigError:
            for submission in submissions:
                try:
                    jobs += sweep.submit([submission])
                except ConfigError as error:
                    jobs.append(submission[0])
                    refused.append((submission[0], error))
            if not sweep.asked:
                raise
        for job, cause in refused:
            console.print(str(cause), style="red")
            Failure.of(cause).record(job.directory)
            sweep.asked[job.directory.name] = job
        sweep.file.write(sweep.directory)
        return jobs

    def outcome(self, job: Job) -> JobReturn:
        result = RunDir(job.directory).read_result()
        if interruption.reason or result is None or result.status == "interrupted":
            raise _Halt
        if result.status == "failed" and self.sweep.options["fail_fast"]:
            raise _Halt
        value = score(result, job.settings)[1] if result.finished else None
        self.scored |= value is not None
        returned = JobReturn(working_dir=str(job.directory))
        returned.status = JobStatus.FAILED if value is None else JobStatus.COMPLETED
        returned.return_value = _FailedTrial(result.reason or "No score.") if value is None else value
        return returned


class SweepLauncher(Launcher):
    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        require(isinstance(task_function, _Search), "hydra/launcher=fork serves only python -m framework.run.")
        self.search: _Search = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        returns = [self.search.outcome(job) for job in self.search.run(job_overrides)]
        for returned, lines in zip(returns, job_overrides):
            returned.overrides = list(lines)
        return returns


def search(
    sweep: Sweep, compose: Callable[[Sequence[str]], Submission], loader: ConfigLoader, callbacks: Callbacks
) -> None:
    config, trials = copy.deepcopy(sweep.master), _Search(sweep, compose)
    with open_dict(config):
        config.hydra.launcher = OmegaConf.create({"_target_": OURS})
    if "optuna" in config.hydra.sweeper._target_:
        from framework.launch.optuna import configure

        configure(config, sweep, loader)
    context = HydraContext(config_loader=loader, callbacks=callbacks)
    try:
        plugin = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=trials, config=config)
        plugin.sweep(arguments=list(config.hydra.overrides.task))
    except _Halt:
        pass
    except _FailedTrial as error:
        sweep.conclude()
        raise RunError(
            "The search ended early: more trials failed than hydra.sweeper.max_failure_rate allows."
        ) from error
    except (ValueError, RuntimeError) as error:
        # Optuna's sweeper raises when it has no trial to call the best, and when the last of a grid has failed.
        if not any(text in str(error) for text in ("No trials are completed", "`Study.stop`")):
            raise
        if not trials.scored:
            sweep.conclude()
            raise RunError("No trial of the search gave its objective a finite value.") from error
