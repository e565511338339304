"""Searching with one of Hydra's sweepers, such as Optuna's.

The sweeper only proposes trials. It hands each batch to `hydra_plugins.framework_launcher.ForkLauncher`, which
passes it on to `Trials`. The `Sweep` then checks, names, records and runs them as it does the jobs of a grid.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from framework.compat.hydra import HydraCallbacks
from framework.config.job import Job
from framework.config.loader import ConfigLoader
from framework.core.errors import ConfigError, RunError, require, require_count
from framework.core.objective import Objective
from framework.distributed.signals import interruption
from framework.rundir.sweep import score
from framework.sweep.jobs import Composer
from framework.sweep.sweep import FORK_LAUNCHER, Sweep
from framework.terminal.console import console


def search(sweep: Sweep, composer: Composer, loader: ConfigLoader, callbacks: HydraCallbacks) -> None:
    """Run the trials that the config's `hydra.sweeper` proposes, until it is done or the sweep is interrupted."""
    config = copy.deepcopy(sweep.master)
    with open_dict(config):
        config.hydra.launcher = OmegaConf.create({"_target_": FORK_LAUNCHER})
    if "optuna" in config.hydra.sweeper["_target_"]:
        _configure_optuna(config, sweep, loader)
    trials = Trials(sweep, composer)
    context = HydraContext(config_loader=loader, callbacks=callbacks)
    try:
        sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=trials, config=config)
        sweeper.sweep(arguments=list(config.hydra.overrides.task))
    except _EndSearch:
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
        if not trials.any_scored:
            sweep.conclude()
            raise RunError("No trial of the search gave its objective a finite value.") from error


class _EndSearch(BaseException):
    """Ends a search from inside its sweeper, which would take an `Exception` for a failed trial."""


class _FailedTrial(Exception):
    """The outcome of a trial without a score. A sweeper raises it when it has seen more of them than it allows."""


@dataclass
class Trials:
    """Runs a sweeper's trials. It poses as the task function, because the sweeper passes that on to its launcher."""

    sweep: Sweep
    composer: Composer
    any_scored: bool = False

    def __call__(self, config: DictConfig) -> None:
        """Refuse a sweeper that calls the task function itself."""
        raise RunError("This sweeper runs jobs without a launcher, which is not supported.")

    def run(self, batch: Sequence[Sequence[str]]) -> list[JobReturn]:
        """Run the trials with these overrides, and return the score or the failure of each."""
        jobs = [self.composer.chosen(overrides) for overrides in batch]
        try:
            self.sweep.assign_folders(jobs)
        except ConfigError:  # The sweep is full. That is no trial's fault, so it ends the search.
            self.sweep.conclude()
            raise
        try:
            self.sweep.run(jobs)
        except ConfigError:
            self._run_one_by_one(jobs)
        return [self._job_return(job, overrides) for job, overrides in zip(jobs, batch)]

    def _run_one_by_one(self, jobs: list[Job]) -> None:
        """Count a trial with invalid values as failed. If no trial so far was valid, the command is what is wrong."""
        refusals = []
        for job in jobs:
            try:
                self.sweep.run([job])
            except ConfigError as error:
                refusals.append((job, error))
        for job, refusal in refusals:
            if not self.sweep.jobs:
                raise refusal
            console.print(str(refusal), style="red")
            self.sweep.add_refused(job, refusal)

    def _job_return(self, job: Job, overrides: Sequence[str]) -> JobReturn:
        result = self.sweep.outcome(job)
        failed = result.status in ("failed", "damaged")
        if interruption.reason or not (result.finished or failed) or (failed and self.sweep.options.fail_fast):
            raise _EndSearch
        value = score(result, job.settings).value if result.finished else None
        returned = JobReturn(overrides=list(overrides), working_dir=str(job.directory))
        if value is None:
            returned.status = JobStatus.FAILED
            returned.return_value = _FailedTrial(result.reason or "No score.")
        else:
            returned.status = JobStatus.COMPLETED
            returned.return_value = value
            self.any_scored = True
        return returned


def _configure_optuna(config: DictConfig, sweep: Sweep, loader: ConfigLoader) -> None:
    """Fill in the settings of Optuna's sweeper that follow from the rest of the config, and refuse contradictions."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sweeper = config.hydra.sweeper
    objective = Objective(**config.objective)
    set_by_user = loader.sweeper_keys_set(config, except_by="optuna_sweeper")
    direction = "minimize" if objective.direction == "min" else "maximize"
    require(
        "direction" not in set_by_user or sweeper.direction == direction,
        f"hydra.sweeper.direction is {sweeper.direction}, but the objective is to {direction} {objective.metric}. "
        "The search follows objective.metric and objective.direction.",
    )
    sweeper.direction = direction
    if "max_failure_rate" not in set_by_user:
        sweeper.max_failure_rate = 1.0
    require(0 <= sweeper.max_failure_rate <= 1, "hydra.sweeper.max_failure_rate must be between 0 and 1.")
    require_count("hydra.sweeper.n_trials", sweeper.n_trials)
    require_count("hydra.sweeper.n_jobs", sweeper.n_jobs)
    require(
        (sweep.options.jobs or 0) <= sweeper.n_jobs,
        f"sweep.jobs is {sweep.options.jobs}, but Optuna proposes {sweeper.n_jobs} trials at a time. "
        "Raise hydra.sweeper.n_jobs.",
    )
    require(not sweep.options.paired, "sweep.paired is for grids. Optuna chooses each value by itself.")
    # A search continues by making the same choices again, and finding those trials done.
    if sweeper.storage and sweeper.study_name:
        require(
            not sweep.existed,
            "A named study in hydra.sweeper.storage remembers its trials, so it cannot make the same choices again. "
            "To add trials to it, use a new directory.",
        )
    elif sweeper.sampler.get("seed", 0) is None:
        sweeper.sampler.seed = sweep.options.seed
