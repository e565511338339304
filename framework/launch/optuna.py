"""The settings of Hydra's Optuna sweeper that follow from the rest of the config."""

import optuna
from hydra.types import RunMode
from omegaconf import DictConfig

from framework.config.loader import Loader
from framework.config.overrides import parse
from framework.core.errors import require, require_count
from framework.core.objective import Objective
from framework.launch.sweep import Sweep


def configure(config: DictConfig, sweep: Sweep, loader: Loader) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sweeper, objective = config.hydra.sweeper, Objective(**config.objective)
    chosen = _set_by_the_user(config, loader)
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


def _set_by_the_user(config: DictConfig, loader: Loader) -> set[str]:
    """The sweeper's keys that a file or the command line sets. Their values could equal the plugin's defaults."""
    typed = list(config.hydra.overrides.hydra)
    keys = {parse(line).key_or_group.removeprefix("hydra.sweeper.") for line in typed}
    choices, _ = loader._choices([*typed, *config.hydra.overrides.task], None)
    _, repository = loader._parse_overrides_and_create_caching_repo(loader.name, choices)
    for default in loader.compute_defaults_list(loader.name, choices, RunMode.MULTIRUN).defaults:
        loaded = loader._load_single_config(default, repository)
        if loaded.provider != "optuna_sweeper":
            keys |= set((loaded.config.get("hydra") or {}).get("sweeper") or {})
    return keys
