"""Exact, fast PyTorch experiments.

`Runner` trains a model with a task, such as `Supervised`, on `Data`. A `Callback` is sent events, and steers the run
with directives, such as `Stop`. The command line is `python -m framework.run --help`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names are imported on first use, so that `--help` loads no torch. Type checkers and IDEs read these imports.
if TYPE_CHECKING:
    from framework.core.directives import *  # noqa: F403
    from framework.core.errors import ConfigError, RunError  # noqa: F401
    from framework.core.loss import Histogram, Loss, Max, Mean, Min, Sum, Task  # noqa: F401
    from framework.core.objective import Objective  # noqa: F401
    from framework.core.tasks import CausalLM, Classifier, NextToken, Supervised, accuracy  # noqa: F401
    from framework.data import Data, Pad, mix  # noqa: F401
    from framework.distributed.memory import AutoGC, ManualGC  # noqa: F401
    from framework.engine.events import *  # noqa: F403
    from framework.engine.settings import Stage  # noqa: F401
    from framework.engine.train_step import Update  # noqa: F401
    from framework.engine.view import Progress, RunView  # noqa: F401
    from framework.engine.weights import load_weights  # noqa: F401
    from framework.optim import Schedule  # noqa: F401
    from framework.rundir.result import Result  # noqa: F401
    from framework.runner import Runner  # noqa: F401

_NAMES = {
    "core.directives": "Directive DropGradients Evaluate HoldSchedule OverrideClipping RollBack Save Set Skip Stop",
    "core.errors": "ConfigError RunError",
    "core.loss": "Histogram Loss Max Mean Min Sum Task",
    "core.objective": "Objective",
    "core.tasks": "CausalLM Classifier NextToken Supervised accuracy",
    "data": "Data Pad mix",
    "distributed.memory": "AutoGC ManualGC",
    "engine.events": "Answer Callback Event RunStart BatchReady LossComputed BackwardDone GradientEvent "
    "GradientsUnscaled GradientsClipped UpdateStarting StepDone MetricsLogged Evaluated CheckpointSaved RunEnd",
    "engine.settings": "Stage",
    "engine.train_step": "Update",
    "engine.view": "Progress RunView",
    "engine.weights": "load_weights",
    "optim": "Schedule",
    "rundir.result": "Result",
    "runner": "Runner",
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'framework' has no attribute {name!r}")
        return getattr(import_module(f"framework.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
