"""Letting a user's policy set live hyperparameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from framework import Callback, GradientsUnscaled, RunStart, Set, StepDone
from framework.callbacks.probes import ParameterProbe, Summaries
from framework.core.directives import GROUP_BOUNDS, check_bounds, name_in
from framework.core.errors import RunError, require, require_count

OF_THE_RUN = ("progress", "loss", "loss_change", "score", "grad_norm", "applied", "lr", "batch_size", "accumulation")
OF_A_GROUP = ("gradient_norm", "weight_norm", "update_norm", *GROUP_BOUNDS)
_FRACTIONS = {"progress", "applied", "beta1", "beta2", "momentum", "dropout"}  # These are from 0 to 1 already.
_SIGNED = {"loss", "loss_change", "score", "weight_decay"}


class Controller(Callback):
    """Lets a policy, such as a reinforcement learner, set live hyperparameters. The policy runs on rank 0.

    An observation is a float32 vector. It holds the values that `OF_THE_RUN` names, then those of `OF_A_GROUP` for
    each group, all scaled to [-1, 1], and then a mask that is 1 for each value that is known.

    Args:
        policy: Maps an observation to one action from -1 to 1 for each hyperparameter. A NaN changes nothing. It may
            have `start(observation_size, action_size)`, `state_dict` and `load_state_dict`.
        actions: For each live hyperparameter, the two values that -1 and 1 stand for.
        every: The steps between two calls of the policy.
        groups: The parameter groups to observe. By default they are those that the run starts with.
    """

    def __init__(
        self,
        policy: Callable[[Tensor], Any],
        actions: Mapping[str, Sequence[float] | None],
        every: int = 10,
        groups: Sequence[str] | None = None,
    ):
        require(callable(policy), "controller.policy must be callable: policy(observation) -> actions.")
        require_count("controller.every", every)
        self.actions = {key: pair for key, pair in actions.items() if pair is not None}
        require(self.actions, "controller.actions is empty. Write, for example, {lr_scale: [0.25, 4]}.")
        for key, pair in self.actions.items():
            check_bounds("controller.actions", {name_in(key): pair})
        self.policy: Any = policy
        self.listen_every = every
        self.groups = groups
        self._is_rank0 = False
        self._probe = ParameterProbe("group", samples=0)
        self._state: dict[str, Any] = {}  # the first groups, the previous loss and, until it starts, the policy's state

    def on_run_start(self, event: RunStart) -> None:
        for key in self.actions:
            for action in (-1, 1):
                event.run.check(Set(key, self._value(key, action), "policy"))
        if not event.resumed or not self._state:
            self._state = {"groups": event.run.groups, "loss": math.nan}
        self._observed = list(self.groups or self._state["groups"])
        self._is_rank0 = event.rank == 0
        event.run.world.broadcast_from_rank0(self._start_policy)

    def _start_policy(self) -> None:
        if hasattr(self.policy, "start"):
            values = len(OF_THE_RUN) + len(OF_A_GROUP) * len(self._observed)
            self.policy.start(2 * values, len(self.actions))
        if "policy" in self._state:
            self.policy.load_state_dict(self._state.pop("policy"))

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        self._probe.before_update(event)

    def on_step_done(self, event: StepDone) -> list[Set]:
        summaries = self._probe.after_update(event)
        chosen = event.run.world.broadcast_from_rank0(lambda: self._decide(self._observe(event, summaries)))
        self._state["loss"] = event.loss
        event.log({f"controller/{key}": value for key, value in chosen.items()})
        return [Set(key, value, "policy") for key, value in chosen.items() if event.run.changes.get(key) != value]

    def _observe(self, event: StepDone, summaries: Summaries) -> Tensor:
        run = event.run
        of_the_run = {
            "progress": run.progress.fraction,
            "loss": event.loss,
            "loss_change": event.loss - self._state["loss"],
            "score": run.metrics.get(run.objective.metric, math.nan),
            "grad_norm": event.grad_norm,
            "applied": event.applied,
            "lr": event.lr,
            "batch_size": run.batch_size,
            "accumulation": run.microbatches,
        }
        scaled = [_scaled(name, of_the_run[name]) for name in OF_THE_RUN]
        for group in self._observed:
            for name in OF_A_GROUP:
                if name in GROUP_BOUNDS:
                    value = run.hyperparameter(group, name)
                else:
                    summary = summaries.get((name.removesuffix("_norm"), group))
                    value = summary.norm if summary else math.nan
                scaled.append(_scaled(name, value))
        values = torch.tensor(scaled, dtype=torch.float32)
        return torch.cat([values.nan_to_num(0), ~values.isnan()])

    def _decide(self, observation: Tensor) -> dict[str, float]:
        actions = torch.as_tensor(self.policy(observation), dtype=torch.float64).reshape(-1).tolist()
        if len(actions) != len(self.actions):
            raise RunError(f"The policy returned {len(actions)} actions, but controls {', '.join(self.actions)}.")
        return {key: self._value(key, action) for key, action in zip(self.actions, actions) if not math.isnan(action)}

    def _value(self, key: str, action: float) -> float:
        """The value that an action stands for. Magnitudes are spread geometrically, so that 0 in [0.25, 4] means 1."""
        low, high = self.actions[key]
        share = (min(max(action, -1), 1) + 1) / 2
        geometric = low > 0 and name_in(key) not in _FRACTIONS
        value = min(low * (high / low) ** share if geometric else low + (high - low) * share, high)
        return value if name_in(key) in GROUP_BOUNDS else round(value)

    def close(self) -> None:
        """Free the copies of the weights that a failed step left."""
        self._probe.clear()

    def state_dict(self) -> dict[str, Any]:
        if self._is_rank0 and hasattr(self.policy, "state_dict"):
            return self._state | {"policy": self.policy.state_dict()}
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state


def _scaled(name: str, value: float) -> float:
    """An observed value from -1 to 1, or NaN. The scales are fixed, so that a policy means the same in every run."""
    if not math.isfinite(value):
        return math.nan
    if name in _SIGNED:
        value = math.asinh(value) / 5
    elif name not in _FRACTIONS:
        value = math.log10(value) / 10 if value > 0 else -1
    return min(max(float(value), -1), 1)
