"""The settings of Hydra's Optuna sweeper that follow from the rest of the config."""

import optuna
from omegaconf import DictConfig

from framework.config.loader import ConfigLoader
from framework.core.errors import require, require_count
from framework.core.objective import Objective
from framework.launch.sweep import Sweep


def configure(config: DictConfig, sweep: Sweep, loader: ConfigLoader) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sweeper, objective = config.hydra.sweeper, Objective(**config.objective)
    chosen = loader.sweeper_keys_set(config, except_by="optuna_sweeper")
    direction = "minimize" if objective.direction == "min" else "maximize"
    require(
        "direction" not in chosen or sweeper.direction == direction,
        f"hydra.sweeper.direction is {sweeper.direction}, but the objective is to {direction} {objective.metric}. "
        "The search follows objective.metric and objective.direction.",
    )
    sweeper.direction = direction
    if "max_failure_rate" not in chosen:
        sweeper.max_failure_rate = 1.0
    require(0 <= sweeper.max_failure_rate <= 1, "hydra.sweeper.max_failure_rate must be between 0 and 1.")
    require_count("hydra.sweeper.n_trials", sweeper.n_trials)
    require_count("hydra.sweeper.n_jobs", sweeper.n_jobs)
    require(
        (sweep.options["jobs"] or 0) <= sweeper.n_jobs,
        f"sweep.jobs is {sweep.options['jobs']}, but Optuna proposes {sweeper.n_jobs} trials at a time. "
        "Raise hydra.sweeper.n_jobs.",
    )
    require(not sweep.options["paired"], "sweep.paired is for grids. Optuna chooses each value by itself.")
    # A search continues by making the same choices again, and finding those trials done.
    if sweeper.storage and sweeper.study_name:
        require(
            not sweep.existed,
            "A named study in hydra.sweeper.storage remembers its trials, so it cannot make the same choices again. "
            "To add trials to it, use a new directory.",
        )
    elif sweeper.sampler.get("seed", 0) is None:
        sweeper.sampler.seed = sweep.options["seed"]
