"""Exact, fast PyTorch experiments. Names are imported on first use, so that `--help` loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.core.directives import *  # noqa: F403
    from framework.core.errors import ConfigError, RunError  # noqa: F401
    from framework.core.loss import Histogram, Loss, Max, Mean, Min, Sum  # noqa: F401
    from framework.core.objective import Objective  # noqa: F401
    from framework.core.tasks import CausalLM, Classifier, NextToken, Supervised, accuracy  # noqa: F401
    from framework.data import Data, Pad, mix  # noqa: F401
    from framework.engine.settings import Stage  # noqa: F401
    from framework.engine.weights import load_weights  # noqa: F401
    from framework.optim import Schedule  # noqa: F401
    from framework.runner import Runner  # noqa: F401

_HOMES = {
    "core.loss": "Histogram Loss Max Mean Min Sum",
    "core.objective": "Objective",
    "core.errors": "ConfigError RunError",
    "core.tasks": "CausalLM Classifier NextToken Supervised accuracy",
    "core.directives": "DropGradients Evaluate HoldSchedule OverrideClipping RollBack Save Set Skip Stop",
    "data": "Data Pad mix",
    "distributed.garbage": "AutoGC ManualGC",
    "engine.settings": "Stage",
    "engine.weights": "load_weights",
    "optim": "Schedule",
    "runner": "Runner",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'framework' has no attribute {name!r}")
    return getattr(import_module(f"framework.{_MODULE_OF[name]}"), name)
