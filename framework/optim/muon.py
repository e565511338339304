"""Muon (Jordan and others, 2024), with the settings of `torch.optim.Muon`."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from framework.core.tensors import full_tensor, local_region, local_tensor

_BATCH_ELEMENTS = 2**24  # Matrices are stacked up to this many numbers, which bounds the extra memory.


class Muon(torch.optim.Optimizer):
    """SGD with momentum, whose update of each matrix is made orthogonal by Newton-Schulz iterations.

    Unlike torch's, it works on all matrices of one shape at once, takes convolutions and sharded parameters, and on
    a CPU iterates in the parameters' dtype, because bfloat16 is slow there.

    Args:
        params: Parameters or groups of them. Each must have at least two dimensions.
        lr: The learning rate.
        weight_decay: The decoupled weight decay, as in AdamW.
        momentum: The decay of the gradient's running average.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The coefficients of the linear, cubic and quintic terms of an iteration.
        eps: The smallest norm that a matrix is divided by before the iterations.
        ns_steps: The number of iterations.
        adjust_lr_fn: How the rate is scaled for a matrix's shape. With "match_rms_adamw", AdamW's rates carry over.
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
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "eps": eps,
            "ns_coefficients": ns_coefficients,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)
        if any(parameter.ndim < 2 for group in self.param_groups for parameter in group["params"]):
            raise ValueError("Muon takes only matrices. Give the other parameters a group with another optimizer")

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient. With sharded parameters, this is collective."""
        for group in self.param_groups:
            by_shape: dict[tuple[object, ...], list[Tensor]] = {}  # A matrix goes with those shaped as its transpose.
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape.setdefault((*sorted(_matrix_shape(parameter)), parameter.dtype), []).append(parameter)
            for parameters in by_shape.values():
                count = max(1, _BATCH_ELEMENTS // parameters[0].numel())
                for start in range(0, len(parameters), count):
                    batch = parameters[start : start + count]
                    directions = torch.stack([self._wide_direction(parameter, group) for parameter in batch])
                    for parameter, direction in zip(batch, _orthogonalise(directions, group)):
                        _descend(parameter, direction, group)

    def _wide_direction(self, parameter: Tensor, group: dict[str, Any]) -> Tensor:
        """Update the momentum, and return the whole direction of descent as a matrix that is no taller than wide."""
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        direction = state["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
        if group["nesterov"]:
            direction = parameter.grad.lerp(direction, group["momentum"])
        matrix = full_tensor(direction).flatten(1)
        return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _matrix_shape(parameter: Tensor) -> tuple[int, int]:
    return len(parameter), parameter.numel() // len(parameter)


def _orthogonalise(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    linear, cubic, quintic = group["ns_coefficients"]
    if matrices.is_cuda and matrices.dtype != torch.float64:
        matrices = matrices.bfloat16()
    matrices = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def _descend(parameter: Tensor, wide_direction: Tensor, group: dict[str, Any]) -> None:
    """Decay this rank's part of a parameter, and move it along its part of the direction."""
    rows, columns = _matrix_shape(parameter)
    if group["adjust_lr_fn"] == "match_rms_adamw":
        factor = 0.2 * math.sqrt(max(rows, columns))
    else:
        factor = math.sqrt(max(1, rows / columns))
    direction = (wide_direction.T if rows > columns else wide_direction).reshape(parameter.shape)
    if group["weight_decay"]:
        local_tensor(parameter).mul_(1 - group["lr"] * group["weight_decay"])
    local_tensor(parameter).add_(direction[local_region(parameter)], alpha=-group["lr"] * factor)
