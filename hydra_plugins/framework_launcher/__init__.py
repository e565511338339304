"""Hydra takes a launcher only from this namespace. Every Hydra app imports it, so it loads the framework lazily."""

from collections.abc import Sequence

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class ForkLauncher(Launcher):
    """The `_target_` of the default `hydra/launcher=fork`, and the launcher to which a sweeper hands its trials."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from framework.core.errors import ConfigError
        from framework.sweep.search import Trials

        if not isinstance(task_function, Trials):
            raise ConfigError("hydra/launcher=fork serves only python -m framework.run.")
        self._trials = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        return self._trials.run(job_overrides)
