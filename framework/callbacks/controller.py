"""Letting a user's policy set live hyperparameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from framework.callbacks.probes import ParameterProbe, Summaries
from framework.core.directives import Set
from framework.core.errors import RunError, require, require_count
from framework.core.events import GradientsUnscaled, RunStart, StepDone
from framework.engine.live import GROUP_BOUNDS, check_bounds

OF_THE_RUN = ("progress", "loss", "loss_change", "score", "grad_norm", "applied", "lr", "batch_size", "accumulation")
OF_A_GROUP = ("gradient_norm", "weight_norm", "update_norm", *GROUP_BOUNDS)
_SHARES = {"progress", "applied", "beta1", "beta2", "momentum", "dropout"}  # already from 0 to 1
_SIGNED = {"loss", "loss_change", "score", "weight_decay"}


class Controller:
    """After every `every`-th step, rank 0 calls `policy(observation)` for actions from -1 to 1.

    A policy may have `start(observation_size, action_size)`, `state_dict` and `load_state_dict`. `actions`
    maps each live hyperparameter to the values that -1 and 1 stand for; a NaN leaves one as it is. An
    observation holds `OF_THE_RUN`, then `OF_A_GROUP` for each of `groups` (by default those that the run
    starts with), then a mask that is 1 for each of those values that is known.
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
            check_bounds({_name(key): pair}, "controller.actions")
        self.policy: Any = policy
        self.listen_every, self.groups, self._leads = every, groups, False
        self._probe = ParameterProbe("group", samples=0)
        self._state: dict[str, Any] = {}

    def on_run_start(self, event: RunStart) -> None:
        run = event.run
        for key in self.actions:
            for end in (-1, 1):
                run.live.checked(key, self._value(key, end))
        if not event.step or not self._state:
            self._state = {"groups": [group.name for group in run.optimizers.groups], "loss": math.nan}
        self._observed = list(self.groups or self._state["groups"])
        self._leads = run.world.is_rank0
        run.world.broadcast_from_rank0(self._start_policy)

    def _start_policy(self) -> None:
        if hasattr(self.policy, "start"):
            self.policy.start(2 * (len(OF_THE_RUN) + len(OF_A_GROUP) * len(self._observed)), len(self.actions))
        if "policy" in self._state:
            self.policy.load_state_dict(self._state.pop("policy"))

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        self._probe.before_update(event)

    def on_step_done(self, event: StepDone) -> list[Set]:
        summaries = self._probe.after_update(event)
        chosen = event.run.world.broadcast_from_rank0(lambda: self._decide(self._observe(event, summaries)))
        self._state["loss"] = event.loss
        event.log({f"controller/{key}": value for key, value in chosen.items()})
        return [Set(key, value, "policy") for key, value in chosen.items() if event.run.live.values.get(key) != value]

    def _observe(self, event: StepDone, summaries: Summaries) -> Tensor:
        run = event.run
        facts = (
            *(run.timeline.fraction, event.loss, event.loss - self._state["loss"]),
            *(run.latest.get(run.objective.metric, math.nan), event.grad_norm, event.applied, event.lr),
            *(run.live.batch_size, run.feed.division.microbatches),
        )
        named = list(zip(OF_THE_RUN, facts, strict=True))
        numbers = {group.name: number for number, group in enumerate(run.optimizers.groups)}
        for group in self._observed:
            for name in OF_A_GROUP:
                if name in GROUP_BOUNDS:
                    value = run.live.current(name, numbers[group]) if group in numbers else math.nan
                else:
                    value = getattr(summaries.get((name.removesuffix("_norm"), group)), "norm", math.nan)
                named.append((name, value))
        values = torch.tensor([_normalised(name, value) for name, value in named], dtype=torch.float32)
        return torch.cat([values.nan_to_num(0), ~values.isnan()])

    def _decide(self, observation: Tensor) -> dict[str, float]:
        answer = torch.as_tensor(self.policy(observation), dtype=torch.float64).reshape(-1).tolist()
        if len(answer) != len(self.actions):
            raise RunError(f"The policy returned {len(answer)} actions, but controls {', '.join(self.actions)}.")
        return {key: self._value(key, action) for key, action in zip(self.actions, answer) if not math.isnan(action)}

    def _value(self, key: str, action: float) -> float:
        """Magnitudes are spread geometrically, so that 0 in [0.25, 4] means 1."""
        (low, high), share = self.actions[key], (min(max(action, -1), 1) + 1) / 2
        geometric = low > 0 and _name(key) not in _SHARES
        value = min(low * (high / low) ** share if geometric else low + (high - low) * share, high)
        return value if _name(key) in GROUP_BOUNDS else round(value)

    def close(self) -> None:
        self._probe.clear()

    def state_dict(self) -> dict[str, Any]:
        stateful = self._leads and hasattr(self.policy, "state_dict")
        return self._state | ({"policy": self.policy.state_dict()} if stateful else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _normalised(name: str, value: float) -> float:
    """From -1 to 1, or NaN. The scales are fixed, so that a policy means the same in every run."""
    if not math.isfinite(value):
        return math.nan
    if name in _SIGNED:
        value = math.asinh(value) / 5
    elif name not in _SHARES:
        value = math.log10(value) / 10 if value > 0 else -1
    return min(max(float(value), -1), 1)
