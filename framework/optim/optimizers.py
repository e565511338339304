"""The optimizers of a run, stepped as one and saved by parameter name.

Stock Adam, AdamW and SGD take a fast path: torch's fused kernels are called directly, on the optimizer's own state.
The kernels take the gradients' divisor and the skip flag as tensors, so the host reads nothing from the device. That
also saves the Python in `step()`, which is a fifth of a small model's step. Any other optimizer has `step()` called.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from framework.compat.pytorch import fused_adam_, fused_adamw_, fused_sgd_, step_hooks
from framework.core.errors import require
from framework.core.tensors import constant, is_sharded, local_tensor
from framework.optim.gradients import Gradients
from framework.optim.groups import Group

_Rate = Tensor | float

_FUSED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
_AMSGRAD_STATE = (*_ADAM_STATE, "max_exp_avg_sq")
# The config, a torch scheduler or a live change decides these settings, so a checkpoint must not.
SET_FROM_OUTSIDE = {"lr", "initial_lr", "max_lr", "min_lr", "weight_decay", "betas", "eps"}
SET_FROM_OUTSIDE |= {"momentum", "base_momentum", "max_momentum"}


class Optimizers:
    """All optimizers of a run. Most runs have one, but a group may name its own."""

    def __init__(self, groups: list[Group], device: torch.device):
        self.groups = groups
        self.members = list({id(group.optimizer): group.optimizer for group in groups}.values())
        for optimizer in self.members:
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            require(
                closure is None or closure.default is not closure.empty,
                f"{type(optimizer).__name__} evaluates the loss several times in a step, which is not supported.",
            )
        for group in groups:
            _avoid_faulty_kernels(group)
        self.initial = [copy.deepcopy(_own_settings(group)) for group in groups]  # each group's settings as built
        # For each optimizer, these are the places of its groups among all groups.
        self._places = [
            [place for place, group in enumerate(groups) if group.optimizer is optimizer] for optimizer in self.members
        ]
        self._fused: dict[int, _FusedGroup] = {}  # An optimizer takes the fast path with all its groups, or with none.
        for places in self._places:
            if all(_can_fuse(groups[place]) for place in places):
                self._fused |= {place: _FusedGroup(groups[place]) for place in places}
        self._mixed_dtypes = any(each.grad_dtype != each.dtype for group in groups for each in group.parameters)
        # The kernels take their flags as float32 tensors.
        self._applied = torch.zeros((), dtype=torch.float32, device=device)
        self._skipped = torch.zeros((), dtype=torch.float32, device=device)
        self._one = constant(1, torch.float32, device)

    def step(self, gradients: Gradients, rates: Sequence[_Rate], ok: Tensor) -> None:
        """Update the parameters with each group's rate. If the boolean `ok` is false, nothing changes."""
        self._applied.copy_(ok)
        torch.sub(self._one, self._applied, out=self._skipped)
        grad_dtypes = _cast_to_weights(gradients) if self._mixed_dtypes else {}
        for optimizer, places in zip(self.members, self._places):
            if places[0] in self._fused and not gradients.sparse and not any(step_hooks(optimizer)):
                for place in places:
                    if gradients.dtype == torch.float64:  # The kernels take only a float32 divisor.
                        gradients.apply(place)
                    self._fused[place].step(gradients, place, rates[place], self._applied, self._skipped)
            elif ok:
                self._call_step(optimizer, places, gradients, rates)
        for parameter, dtype in grad_dtypes.items():
            parameter.grad = None
            parameter.grad_dtype = dtype

    @torch.no_grad()
    def _call_step(self, optimizer: Optimizer, places: list[int], gradients: Gradients, rates: Sequence[_Rate]) -> None:
        """Call the optimizer's own `step()`, with true gradients, and with the scheduled rates in its groups."""
        base_rates = {place: self.groups[place].settings["lr"] for place in places}
        for place, base_rate in base_rates.items():
            gradients.apply(place)
            if base_rate is not None:  # An optimizer that finds its own rate may have none.
                self.groups[place].settings["lr"] = float(rates[place])
        optimizer.step()
        for place, base_rate in base_rates.items():
            self.groups[place].settings["lr"] = base_rate
            if place in self._fused:
                self._fused[place].forget_state()

    def by_parameter(self) -> dict[str, dict[str, Any]]:
        """Return the state of each parameter that has any, by the parameter's name, with its optimizer's class."""
        return {
            entry.name: {"class": type(group.optimizer).__name__, **state}
            for group in self.groups
            for entry in group.entries
            if (state := group.optimizer.state.get(entry.parameter))
        }

    def load_by_parameter(self, states: dict[str, dict[str, Any]]) -> None:
        """Take over the states that an optimizer of the same class left. Other parameters start afresh."""
        for group in self.groups:
            counts_on_device = group.settings.get("fused") or group.settings.get("capturable")
            for entry in group.entries:
                group.optimizer.state.pop(entry.parameter, None)
                state = dict(states.get(entry.name, {}))
                if state.pop("class", None) == type(group.optimizer).__name__:
                    if isinstance(state.get("step"), Tensor) and not counts_on_device:
                        state["step"] = state["step"].cpu()
                    group.optimizer.state[entry.parameter] = state
        for fused in self._fused.values():
            fused.forget_state()

    def learned_settings(self) -> dict[str, dict[str, Any]]:
        """Return what optimizers have changed in their own groups, such as an estimated step size, by group name."""
        return {
            group.name: {
                key: value
                for key, value in _own_settings(group).items()
                if key not in SET_FROM_OUTSIDE and _may_have_changed(value, initial.get(key))
            }
            for group, initial in zip(self.groups, self.initial)
        }

    def load_learned_settings(self, learned: dict[str, dict[str, Any]]) -> None:
        for group in self.groups:
            group.settings.update(learned.get(group.name, {}))


def _avoid_faulty_kernels(group: Group) -> None:
    # On a CPU, torch 2.13's fused SGD gives wrong numbers for 16-bit parameters.
    if type(group.optimizer) is SGD and any(each.is_cpu and each.itemsize == 2 for each in group.parameters):
        group.settings["fused"] = False
    # The foreach kernels fail on parameters that lie on different meshes.
    if "foreach" in group.settings and any(map(is_sharded, group.parameters)):
        group.settings["foreach"] = False


def _own_settings(group: Group) -> dict[str, Any]:
    """Return a group's settings, without those that depend on the model or on how it is parallelised."""
    return {key: value for key, value in group.settings.items() if key not in ("params", "param_names", "foreach")}


def _may_have_changed(value: Any, initial: Any) -> bool:
    return not callable(value) and (isinstance(value, Tensor) or value != initial)


def _cast_to_weights(gradients: Gradients) -> dict[nn.Parameter, torch.dtype | None]:
    """Give each true gradient the dtype of its parameter, as optimizers need. Return the `grad_dtype`s to put back."""
    grad_dtypes = {}
    for place, parameters in enumerate(gradients.parameters):
        tensors = gradients.apply(place)
        for position, parameter in enumerate(parameters):
            if parameter.grad is not None and parameter.grad.dtype != parameter.dtype:
                grad_dtypes[parameter] = parameter.grad_dtype
                cast = parameter.grad.to(parameter.dtype)
                parameter.grad = None  # torch refuses a `grad_dtype` that the present gradient does not have.
                parameter.grad_dtype = parameter.dtype
                parameter.grad = cast
                tensors[position] = local_tensor(cast)
    return grad_dtypes


def _can_fuse(group: Group) -> bool:
    settings = group.settings
    if type(group.optimizer) not in (Adam, AdamW, SGD) or settings["fused"] is False or settings["differentiable"]:
        return False
    # Zeroed momentum stands in for SGD's special first step, which is the same only without dampening.
    if type(group.optimizer) is SGD and settings["dampening"]:
        return False
    return all(parameter.dtype in _FUSED_DTYPES for parameter in group.parameters)


@dataclass
class _KernelArguments:
    """The lists for one call of a kernel, which takes parameters of one dtype."""

    positions: list[int] = field(default_factory=list)  # among the group's parameters that have a gradient
    parameters: list[Tensor] = field(default_factory=list)
    state: dict[str, list[Tensor]] = field(default_factory=dict)  # by torch's keys, such as "exp_avg"


class _FusedGroup:
    """Updates one group of a stock Adam, AdamW or SGD by the fused kernel, on cached lists of its state."""

    def __init__(self, group: Group):
        self._group = group
        self._is_adam = type(group.optimizer) is not SGD
        self._calls: list[_KernelArguments] = []
        self._step_counts = torch.empty(0)  # Adam's; each parameter's "step" is a view of one element
        self._cache_key: object = None

    def forget_state(self) -> None:
        """Drop the cached lists, because the optimizer's state tensors may have been replaced."""
        self._cache_key = None

    def step(self, gradients: Gradients, place: int, lr: _Rate, applied: Tensor, skipped: Tensor) -> None:
        """Update the group, which has this `place` in `gradients`. One of the two flags is 1, and the other 0."""
        parameters = gradients.parameters[place]
        if not parameters:
            return
        group = self._group
        settings = group.optimizer.param_groups[group.index]  # This is `group.settings`, without the call.
        if self._is_adam:
            state_keys: tuple[str, ...] = _AMSGRAD_STATE if settings["amsgrad"] else _ADAM_STATE
        else:
            state_keys = ("momentum_buffer",) if settings["momentum"] else ()
        subset = None if len(parameters) == len(group.parameters) else list(map(id, parameters))
        if self._cache_key != (state_keys, subset):
            self._cache_state(parameters, state_keys)
            self._cache_key = (state_keys, subset)

        options = {
            "lr": lr,
            "weight_decay": settings["weight_decay"],
            "maximize": settings["maximize"],
            "grad_scale": gradients.divisors[place],
            "found_inf": skipped,
        }
        if self._is_adam:
            self._step_counts.add_(applied)
        tensors = gradients.tensors[place]
        for call in self._calls:
            grads = tensors if len(self._calls) == 1 else [tensors[position] for position in call.positions]
            if self._is_adam:
                kernel = fused_adamw_ if settings["decoupled_weight_decay"] else fused_adam_
                beta1, beta2 = settings["betas"]
                kernel(
                    call.parameters,
                    grads,
                    call.state["exp_avg"],
                    call.state["exp_avg_sq"],
                    call.state.get("max_exp_avg_sq", []),
                    call.state["step"],
                    beta1=beta1,
                    beta2=beta2,
                    eps=settings["eps"],
                    amsgrad=bool(settings["amsgrad"]),
                    **options,
                )
            else:
                fused_sgd_(
                    call.parameters,
                    grads,
                    call.state.get("momentum_buffer", []),
                    momentum=settings["momentum"],
                    dampening=0,
                    nesterov=settings["nesterov"],
                    is_first_step=False,
                    **options,
                )

    def _cache_state(self, parameters: list[nn.Parameter], state_keys: tuple[str, ...]) -> None:
        """Create any state that these parameters lack, and list it for the kernels."""
        states = [self._group.optimizer.state[parameter] for parameter in parameters]
        if self._is_adam:  # The step counts become views of one tensor, so that one addition advances them all.
            device = parameters[0].device
            counts = [torch.as_tensor(state.get("step", 0), dtype=torch.float32, device=device) for state in states]
            self._step_counts = torch.stack(counts)
            for state, count in zip(states, self._step_counts):
                state["step"] = count
        by_dtype: dict[torch.dtype, _KernelArguments] = {}
        for position, (parameter, state) in enumerate(zip(parameters, states)):
            call = by_dtype.setdefault(parameter.dtype, _KernelArguments())
            call.positions.append(position)
            call.parameters.append(local_tensor(parameter).detach())
            for key in state_keys:
                if state.get(key) is None:
                    state[key] = torch.zeros_like(parameter)
                elif key != "step":  # A loaded state may have been saved in another precision.
                    state[key] = state[key].to(parameter.dtype)
                call.state.setdefault(key, []).append(local_tensor(state[key]))
        self._calls = list(by_dtype.values())
