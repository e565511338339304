"""Muon (Jordan and others, 2024), with the settings of `torch.optim.Muon`."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from framework.core.tensors import local, region, whole

_BATCH_ELEMENTS = 2**24


class Muon(torch.optim.Optimizer):
    """Momentum, made orthogonal by Newton-Schulz iterations.

    Unlike torch's, it works on all matrices of one shape at once, takes convolutions and sharded
    parameters, and on a CPU iterates in the parameters' dtype, where bfloat16 would be slow.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
    ):
        if min(lr, weight_decay, momentum) < 0:
            raise ValueError("lr, weight_decay and momentum cannot be negative")
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov, "eps": eps}
        defaults |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}  # type: ignore[dict-item]
        super().__init__(params, defaults)
        if any(parameter.ndim < 2 for group in self.param_groups for parameter in group["params"]):
            raise ValueError("Muon takes only matrices. Give the other parameters a group with another optimizer")

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike: dict[tuple[Any, ...], list[Tensor]] = {}
            for parameter in group["params"]:
                if parameter.grad is not None:
                    alike.setdefault((*sorted(_matrix_shape(parameter)), parameter.dtype), []).append(parameter)
            for parameters in alike.values():
                count = max(1, _BATCH_ELEMENTS // parameters[0].numel())
                for start in range(0, len(parameters), count):
                    self._update(parameters[start : start + count], group)

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        momentum, wide = group["momentum"], []
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            average = state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum)
            direction = whole(parameter.grad.lerp(average, momentum) if group["nesterov"] else average).flatten(1)
            wide.append(direction.T if len(direction) > direction.shape[1] else direction)
        for parameter, matrix in zip(parameters, _orthogonalise(torch.stack(wide), group)):
            rows, columns = _matrix_shape(parameter)
            matching = group["adjust_lr_fn"] == "match_rms_adamw"
            factor = 0.2 * math.sqrt(max(rows, columns)) if matching else math.sqrt(max(1, rows / columns))
            direction = (matrix.T if rows > columns else matrix).reshape(parameter.shape)[region(parameter)]
            if group["weight_decay"]:
                local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
            local(parameter).add_(direction, alpha=-group["lr"] * factor)


def _matrix_shape(parameter: Tensor) -> tuple[int, int]:
    return len(parameter), parameter.numel() // len(parameter)


def _orthogonalise(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    linear, cubic, quintic = group["ns_coefficients"]
    if matrices.is_cuda and matrices.dtype != torch.float64:
        matrices = matrices.bfloat16()
    matrices = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(
            matrices, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear
        )
    return matrices
