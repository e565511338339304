"""torch's fused kernels, called on the stock optimizers' own state.

They take the pending divisor and the skip flag as tensors, so the host reads nothing. Calling them on
cached lists also saves the Python in `step()`, which is a fifth of a small model's step.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from framework.core.tensors import local
from framework.optim.groups import Group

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
