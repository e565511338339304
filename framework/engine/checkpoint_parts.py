"""The parts of a checkpoint that have no owner with a `state_dict` of this form: the user's objects, and the run's
identity.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import SGD, Adam, AdamW

from framework.checkpoint.weights import ModelState
from framework.core.errors import require
from framework.data import Data
from framework.optim.optimizers import Optimizers


@dataclass(frozen=True)
class Identity:
    """What must stay the same within a run, and what another run that starts from its weights needs to know."""

    seed: int
    data: Data
    had_source: bool
    characters: str | None  # what the token numbers stand for, where the data is text

    def _data_order(self) -> dict[str, Any]:
        return {"seed": self.seed, "data.shuffle": self.data.shuffle, "data.group_by_length": self.data.group_by_length}

    def state_dict(self) -> dict[str, Any]:
        text = {"characters": self.characters} if self.characters else {}
        return {**self._data_order(), "had_source": self.had_source, **text}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, value in self._data_order().items():
            require(state.get(key) == value, f"{key} was {state.get(key)} and cannot become {value} within a run.")


@dataclass(frozen=True)
class ModelPart:
    """The model's state dict, without the `omitted` parameters, which a resume takes from the source again."""

    model: nn.Module
    omitted: Collection[str]
    averaged_by: str | None  # the part whose tensors replace the model's own in evaluation and export

    def state_dict(self) -> dict[str, Any]:
        state = ModelState(self.model)
        omitted = set(self.omitted)
        tensors = {name: each for name, each in state.tensors.items() if not each.is_meta and name not in omitted}
        return {
            "by_parameter": tensors,
            "aliases": state.aliases,
            "extra": state.extra,
            "omitted": list(self.omitted),
            "averaged": self.averaged_by,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ModelState(self.model).load(state["by_parameter"], state["origin"], state["omitted"], state["extra"])


@dataclass(frozen=True)
class OptimizerPart:
    """The optimizers' state by parameter name, so that it fits any layout and any grouping."""

    optimizers: Optimizers

    def state_dict(self) -> dict[str, Any]:
        return {"by_parameter": self.optimizers.by_parameter(), "groups": self.optimizers.learned_settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizers.load_by_parameter(state["by_parameter"])
        self._check_shapes()
        self.optimizers.load_learned_settings(state["groups"])

    def _check_shapes(self) -> None:
        """The fused kernels of these optimizers would write past the end of a moment that is too small."""
        for group in self.optimizers.groups:
            if type(group.optimizer) not in (Adam, AdamW, SGD):
                continue
            for entry in group.entries:
                for name, value in group.optimizer.state.get(entry.parameter, {}).items():
                    if value is not None and value.shape != (() if name == "step" else entry.parameter.shape):
                        raise ValueError(f"the optimizer's {name} does not fit {entry.name}")


@dataclass(frozen=True)
class CallbackTensors:
    """The tensors that a callback keeps for each parameter, such as a moving average."""

    callback: Any

    def state_dict(self) -> dict[str, Any]:
        return {"by_parameter": self.callback.parameter_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if hasattr(self.callback, "load_parameter_state"):
            self.callback.load_parameter_state(state["by_parameter"])
