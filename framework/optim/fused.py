"""torch's fused kernels, called on the stock optimizers' own state.

They take the pending divisor and the skip flag as tensors, so the host reads nothing. Calling them on
cached lists also saves the Python in `step()`, which is a fifth of a small model's step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from framework.core.trees import local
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


class Fused:
    def __init__(self, group: Group):
        self.group = group
        self.adam = type(group.optimizer) is not SGD
        self._cached: dict[tuple[str, ...], list[tuple[list[int], list[list[Tensor]]]]] = {}

    def forget(self) -> None:
        """The optimizer's state was replaced."""
        self._cached.clear()

    def _slots(self, settings: dict[str, Any]) -> tuple[str, ...]:
        if self.adam:
            return ("step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if settings["amsgrad"] else []))
        return ("momentum_buffer",) if settings["momentum"] else ()

    def _lists(self, present: list[nn.Parameter], slots: tuple[str, ...]) -> list[tuple[list[int], list[list[Tensor]]]]:
        """For each dtype, the places in `present`, and the lists of parameters and of each slot."""
        by_dtype: dict[torch.dtype, tuple[list[int], list[list[Tensor]]]] = {}
        for place, parameter in enumerate(present):
            state = self.group.optimizer.state[parameter]
            for slot in slots:
                if slot == "step":
                    state[slot] = torch.as_tensor(state.get(slot, 0), dtype=torch.float32, device=parameter.device)
                elif state.get(slot) is None:
                    state[slot] = torch.zeros_like(parameter)
                else:  # it may have been saved in another precision
                    state[slot] = state[slot].to(parameter.dtype)
            places, columns = by_dtype.setdefault(parameter.dtype, ([], [[] for _ in range(1 + len(slots))]))
            places.append(place)
            for column, tensor in zip(columns, [parameter, *(state[slot] for slot in slots)]):
                column.append(local(tensor).detach())
        return list(by_dtype.values())

    def step(
        self,
        present: list[nn.Parameter],
        grads: list[Tensor],
        lr: Any,
        divisor: Tensor | None,
        ok: Tensor,
        skip: Tensor,
    ) -> None:
        settings = self.group.settings
        slots = self._slots(settings)
        if len(present) < len(self.group.parameters):
            lists = self._lists(present, slots)
        elif (lists := self._cached.get(slots, [])) == []:
            lists = self._cached[slots] = self._lists(present, slots)
        shared = {"lr": lr, "weight_decay": settings["weight_decay"], "maximize": settings["maximize"]}
        shared |= {"grad_scale": divisor, "found_inf": skip}
        for places, (parameters, *state) in lists:
            mine = grads if len(lists) == 1 else [grads[place] for place in places]
            if self.adam:
                steps, means, squares, *peaks = state
                torch._foreach_add_(steps, ok, alpha=1)
                kernel = torch._fused_adamw_ if settings["decoupled_weight_decay"] else torch._fused_adam_
                first, second = settings["betas"]
                kernel(
                    parameters,
                    mine,
                    means,
                    squares,
                    peaks[0] if peaks else [],
                    steps,
                    beta1=first,
                    beta2=second,
                    eps=settings["eps"],
                    amsgrad=bool(peaks),
                    **shared,
                )
            else:
                torch._fused_sgd_(
                    parameters,
                    mine,
                    state[0] if state else [],
                    momentum=settings["momentum"],
                    dampening=0,
                    nesterov=settings["nesterov"],
                    is_first_step=False,
                    **shared,
                )
