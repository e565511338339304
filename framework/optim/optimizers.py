"""The optimizers of a run, stepped as one and saved by parameter name."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from framework.core.errors import require
from framework.core.tensors import constant, is_sharded, local
from framework.optim.gradients import Gradients
from framework.optim.groups import Group

# The config, a torch scheduler or a live change decides these, so a checkpoint must not.
_SET_FROM_OUTSIDE = {"lr", "initial_lr", "max_lr", "min_lr", "weight_decay", "betas", "eps"}
_SET_FROM_OUTSIDE |= {"momentum", "base_momentum", "max_momentum"}


class Optimizers:
    def __init__(self, groups: list[Group], device: torch.device):
        self.groups = groups
        self.members = list({id(group.optimizer): group.optimizer for group in groups}.values())
        self._places = [[n for n, group in enumerate(groups) if group.optimizer is each] for each in self.members]
        self._fused = {n: Fused(group) for n, group in enumerate(groups) if can_fuse(group)}
        self._fusable = [all(n in self._fused for n in places) for places in self._places]
        self._recast = any(p.grad_dtype != p.dtype for group in groups for p in group.parameters)
        self.initial = [copy.deepcopy(_settings(group)) for group in groups]
        self._flags = torch.zeros(2, dtype=torch.float32, device=device).unbind()
        self._one = constant(1, torch.float32, device)
        for optimizer in self.members:
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            require(
                closure is None or closure.default is not closure.empty,
                f"{type(optimizer).__name__} evaluates the loss several times in a step, which is not supported.",
            )
        for group in groups:
            if "foreach" in group.settings and any(map(is_sharded, group.parameters)):
                group.settings["foreach"] = False  # it fails on a mix of meshes

    def step(self, gradients: Gradients, rates: Sequence[Any], ok: Tensor) -> None:
        """Update the parameters, unless `ok` is false."""
        applied, skip = self._flags
        applied.copy_(ok)
        torch.sub(self._one, applied, out=skip)
        if self._recast:
            self._cast_to_weights(gradients)
        for optimizer, places, fusable in zip(self.members, self._places, self._fusable):
            hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
            if fusable and not gradients.sparse and not hooked:
                for n in places:
                    if gradients.dtype == torch.float64:  # the kernels take only a float32 divisor
                        gradients.apply(n)
                    divisor = gradients.divisors[n]
                    self._fused[n].step(gradients.parameters[n], gradients.tensors[n], rates[n], divisor, applied, skip)
            elif ok:
                self._general(optimizer, places, gradients, rates)
        if self._recast:
            self._restore_gradient_dtypes(gradients)

    @torch.no_grad()
    def _general(self, optimizer: Optimizer, places: list[int], gradients: Gradients, rates: Sequence[Any]) -> None:
        bases = [self.groups[n].settings["lr"] for n in places]
        for n, base in zip(places, bases):
            gradients.apply(n)
            self.groups[n].settings["lr"] = None if base is None else float(rates[n])
        optimizer.step()
        for n, base in zip(places, bases):
            self.groups[n].settings["lr"] = base
            if n in self._fused:
                self._fused[n].forget()

    def _cast_to_weights(self, gradients: Gradients) -> None:
        self._wider = []
        for n, parameters in enumerate(gradients.parameters):
            gradients.apply(n)
            for place, parameter in enumerate(parameters):
                if parameter.grad is not None and parameter.grad.dtype != parameter.dtype:
                    self._wider.append((parameter, parameter.grad_dtype))
                    cast, parameter.grad = parameter.grad.to(parameter.dtype), None
                    parameter.grad_dtype, parameter.grad = parameter.dtype, cast
                    gradients.tensors[n][place] = local(cast)

    def _restore_gradient_dtypes(self, gradients: Gradients) -> None:
        for parameter, dtype in self._wider:
            parameter.grad, parameter.grad_dtype = None, dtype

    def by_parameter(self) -> dict[str, dict[str, Any]]:
        """The state of each parameter that has any."""
        return {
            entry.name: {"class": type(group.optimizer).__name__, **state}
            for group in self.groups
            for entry in group.entries
            if (state := group.optimizer.state.get(entry.parameter))
        }

    def load_by_parameter(self, states: dict[str, dict[str, Any]]) -> None:
        """Take over the states that an optimizer of the same class left. Other parameters start afresh."""
        for group in self.groups:
            on_device = group.settings.get("fused") or group.settings.get("capturable")
            for entry in group.entries:
                state = dict(states.get(entry.name, {}))
                group.optimizer.state.pop(entry.parameter, None)
                if state.pop("class", None) == type(group.optimizer).__name__:
                    if isinstance(state.get("step"), Tensor) and not on_device:
                        state["step"] = state["step"].cpu()
                    group.optimizer.state[entry.parameter] = state
        for fused in self._fused.values():
            fused.forget()

    def learned_settings(self) -> dict[str, dict[str, Any]]:
        """What optimizers keep in their groups, such as an estimated step size."""
        return {
            group.name: {
                key: value
                for key, value in _settings(group).items()
                if key not in _SET_FROM_OUTSIDE and not _same(value, initial.get(key))
            }
            for group, initial in zip(self.groups, self.initial)
        }

    def load_learned_settings(self, learned: dict[str, dict[str, Any]]) -> None:
        for group in self.groups:
            group.settings.update(learned.get(group.name, {}))


def _settings(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.settings.items() if key not in ("params", "param_names", "foreach")}


def _same(value: Any, initial: Any) -> bool:
    return callable(value) or (not isinstance(value, Tensor) and value == initial)


_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def can_fuse(group: Group) -> bool:
    settings, kind = group.settings, type(group.optimizer)
    if kind not in (Adam, AdamW, SGD) or settings["fused"] is False or settings["differentiable"]:
        return False
    # Zeroed momentum stands in for torch's special first step, which is the same only without dampening.
    if kind is SGD and settings["dampening"]:
        return False
    # On a CPU, torch 2.13's fused SGD gives wrong numbers for 16-bit parameters.
    if kind is SGD and any(parameter.is_cpu and parameter.itemsize == 2 for parameter in group.parameters):
        settings["fused"] = False
        return False
    return all(parameter.dtype in _DTYPES for parameter in group.parameters)


@dataclass
class _Alike:
    """The parameters of one dtype that have a gradient."""

    places: list[int]  # among all that have one
    parameters: list[Tensor]
    slots: list[list[Tensor]]


class Fused:
    def __init__(self, group: Group):
        self.group = group
        self.adam = type(group.optimizer) is not SGD
        self._cached_for: Any = None

    def forget(self) -> None:
        """The optimizer's state was replaced."""
        self._cached_for = None

    def _slots(self, settings: dict[str, Any]) -> tuple[str, ...]:
        if self.adam:
            return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + settings["amsgrad"]]
        return ("momentum_buffer",) if settings["momentum"] else ()

    def _gather(self, present: list[nn.Parameter], slots: tuple[str, ...]) -> None:
        states = [self.group.optimizer.state[parameter] for parameter in present]
        if self.adam:  # the step counts become views of one tensor, so that one addition advances them all
            device = present[0].device
            counts = [torch.as_tensor(state.get("step", 0), dtype=torch.float32, device=device) for state in states]
            self._counts = torch.stack(counts)
            for state, count in zip(states, self._counts):
                state["step"] = count
        by_dtype: dict[torch.dtype, _Alike] = {}
        for place, (parameter, state) in enumerate(zip(present, states)):
            for slot in slots:  # one that was loaded may have been saved in another precision
                state[slot] = (
                    torch.zeros_like(parameter) if state.get(slot) is None else state[slot].to(parameter.dtype)
                )
            names = (*slots, "step") if self.adam else slots
            alike = by_dtype.setdefault(parameter.dtype, _Alike([], [], [[] for _ in names]))
            alike.places.append(place)
            alike.parameters.append(local(parameter).detach())
            for column, name in zip(alike.slots, names):
                column.append(local(state[name]))
        self._lists = list(by_dtype.values())

    def step(
        self,
        present: list[nn.Parameter],
        grads: list[Tensor],
        lr: Any,
        divisor: Tensor | None,
        ok: Tensor,
        skip: Tensor,
    ) -> None:
        if not present:
            return
        settings = self.group.settings
        slots = self._slots(settings)
        wanted = (slots, len(present) == len(self.group.parameters) or list(map(id, present)))
        if wanted != self._cached_for:
            self._gather(present, slots)
            self._cached_for = wanted
        shared = {"lr": lr, "weight_decay": settings["weight_decay"], "maximize": settings["maximize"]}
        shared |= {"grad_scale": divisor, "found_inf": skip}
        if self.adam:
            self._counts.add_(ok)
        for alike in self._lists:
            mine = grads if len(self._lists) == 1 else [grads[place] for place in alike.places]
            if self.adam:
                means, squares, *peaks, steps = alike.slots
                kernel: Any = torch._fused_adamw_ if settings["decoupled_weight_decay"] else torch._fused_adam_
                first, second = settings["betas"]
                state = (means, squares, peaks[0] if peaks else [], steps)
                options = {"beta1": first, "beta2": second, "eps": settings["eps"], "amsgrad": bool(peaks)}
                kernel(alike.parameters, mine, *state, **options, **shared)
            else:
                options = {"momentum": settings["momentum"], "dampening": 0, "nesterov": settings["nesterov"]}
                momenta = alike.slots[0] if slots else []
                torch._fused_sgd_(alike.parameters, mine, momenta, is_first_step=False, **options, **shared)
