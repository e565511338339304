"""The gradients of one update, with the scaling that is still owed to them.

Normalising, unscaling and clipping only change a divisor per group. A fused optimizer applies it in the
pass that it makes anyway.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors

from framework.core.catalog import ParameterInfo
from framework.core.errors import require_positive
from framework.core.tensors import constant, local
from framework.distributed.world import World
from framework.optim.groups import Group

_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_SMALL = 2**13  # numbers in a tensor for which a norm of its own costs more than a copy
_JOINED = 32  # such tensors at a time


class Gradients:
    """`counts` is given where ranks hold different parts. It is true on one holder of each part."""

    def __init__(self, groups: list[Group], world: World, dtype: torch.dtype, counts: Callable[[Tensor], bool] | None):
        self.groups, self.world, self.dtype, self.counts = groups, world, dtype, counts
        self.parameters: list[list[nn.Parameter]] = []  # by group, those that have a gradient
        self.tensors: list[list[Tensor]] = []  # the local, dense numbers of those gradients
        self.divisors: list[Any] = []  # by group; None once applied
        self.sparse = False
        self.norm = self.raw_norm = torch.zeros((), dtype=dtype, device=world.device)
        self._divisor = self._constant(1)
        self._order = 2.0
        everything = [parameter for group in groups for parameter in group.parameters]
        self._plain = all(parameter.grad_dtype == dtype for parameter in everything)
        self._small = sum(local(parameter).numel() for parameter in everything) <= _SMALL * len(everything)

    def _constant(self, value: float) -> Tensor:
        return constant(value, self.dtype, self.world.device)

    def measure(self, divisor: Tensor | float, order: float) -> None:
        """Take stock after the reduction. The true gradient is `.grad / divisor`."""
        self._collect()
        divisor = divisor.to(self.dtype) if isinstance(divisor, Tensor) else self._constant(divisor)
        self._divisor, self._order, self.divisors = divisor, order, [divisor] * len(self.groups)
        self._measure()

    def _collect(self) -> None:
        self.parameters, self.tensors, self.sparse = [], [], False
        for group in self.groups:
            present, tensors = [], []
            for parameter in group.parameters:
                gradient = parameter.grad
                if gradient is None:
                    continue
                if gradient.is_sparse:
                    self.sparse, parameter.grad = True, gradient.coalesce()
                    gradient = parameter.grad.values()
                present.append(parameter)
                tensors.append(local(gradient) if self.counts else gradient)
            self.parameters.append(present)
            self.tensors.append(tensors)

    def _measure(self) -> None:
        everything = [tensor for group in range(len(self.groups)) for tensor in self._counted(group)]
        self.raw_norm = self._across_ranks(self._norm(everything))
        self.norm = self.raw_norm / self._divisor

    def _counted(self, group: int) -> list[Tensor]:
        if self.counts is None:
            return self.tensors[group]
        pairs = zip(self.parameters[group], self.tensors[group])
        return [tensor for parameter, tensor in pairs if tensor.numel() and self.counts(parameter)]

    def _norm(self, tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.zeros((), dtype=self.dtype, device=self.world.device)
        if not self._plain:
            tensors = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
            norms = torch._foreach_norm(tensors, self._order, dtype=self.dtype)
        elif self._order == 2 and tensors[0].is_cpu:
            count = _JOINED if self._small else 1
            norms = tuple(_length(tensors[start : start + count]) for start in range(0, len(tensors), count))
        else:
            norms = torch._foreach_norm(tensors, self._order)
        return torch.linalg.vector_norm(torch.stack(norms), self._order) if norms[1:] else norms[0]

    def _across_ranks(self, norms: Tensor) -> Tensor:
        if self.counts is None:
            return norms
        if math.isinf(self._order):  # a maximum over ranks may lose a NaN
            return self.world.all_reduce_max(norms.nan_to_num(math.inf, math.inf))
        return (self.world.all_reduce(norms.double() ** self._order) ** (1 / self._order)).to(self.dtype)

    def below(self, bound: float) -> Tensor:
        return torch.lt(self.norm, self._constant(bound))

    def group_norms(self) -> Tensor:
        """Each group's true norm before clipping."""
        norms = torch.stack([self._norm(self._counted(group)) for group in range(len(self.groups))])
        return self._across_ranks(norms) / self._divisor

    def clip(self, max_norm: float) -> None:
        """Shrink all gradients alike, so that their global norm is at most `max_norm`."""
        self.divisors = [self._clipped(self.norm, max_norm)] * len(self.groups)

    def clip_groups(self, limits: Mapping[int, float]) -> None:
        """Shrink these groups, each by its own norm."""
        norms = self.group_norms()
        for group, limit in limits.items():
            applied = self.divisors[group] is None
            self.divisors[group] = self._clipped(norms[group], limit) / (self._divisor if applied else 1)

    def _clipped(self, norm: Tensor, limit: float) -> Tensor:
        return torch.add(self._constant(_EPSILON / limit), norm, alpha=1 / limit).clamp_min_(1).mul_(self._divisor)

    def apply(self, group: int) -> list[Tensor]:
        """Make a group's `.grad`s true, and return their local numbers."""
        divisor, tensors = self.divisors[group], self.tensors[group]
        if divisor is not None and tensors:
            torch._foreach_div_(tensors, divisor)
        self.divisors[group] = None
        return tensors

    def drop(self, entries: Collection[ParameterInfo]) -> None:
        """Leave parameters out of this update, and of its norm."""
        for entry in entries:
            entry.parameter.grad = None
        self._collect()
        if all(divisor is self._divisor for divisor in self.divisors):
            self._measure()

    def divisor_of(self, entry: ParameterInfo) -> Any:
        divisor = next(d for group, d in zip(self.groups, self.divisors) if group.name == entry.group)
        return 1.0 if divisor is None else divisor

    def scaled(self, entry: ParameterInfo) -> Tensor | None:
        gradient = entry.parameter.grad
        return None if gradient is None else gradient / float(self.divisor_of(entry))

    def clear(self) -> None:
        self.tensors = []
        for group in self.groups:
            for parameter in group.parameters:
                parameter.grad = None


def _length(tensors: list[Tensor]) -> Tensor:
    """On a CPU, the norm of a long vector takes four times as long as its dot product."""
    flat = _flatten_dense_tensors(tensors)
    return flat.dot(flat).sqrt_() if flat.numel() > 2**15 else torch.linalg.vector_norm(flat)


Clipping = Callable[[Gradients], None]


@dataclass
class ClipNorm:
    max_norm: float = 1.0
    norm_type: float | str = 2.0  # or "inf"

    def __post_init__(self) -> None:
        if self.norm_type == "inf":
            self.norm_type = float("inf")
        require_positive("clipping.max_norm", self.max_norm)
        require_positive("clipping.norm_type", self.norm_type)

    def __call__(self, gradients: Gradients) -> None:
        gradients.clip(self.max_norm)


class ClipPerGroup(ClipNorm):
    def __call__(self, gradients: Gradients) -> None:
        gradients.clip_groups(dict.fromkeys(range(len(gradients.groups)), self.max_norm))


@dataclass
class ClipValue:
    max_value: float = 1.0

    def __post_init__(self) -> None:
        require_positive("clipping.max_value", self.max_value)

    def __call__(self, gradients: Gradients) -> None:
        for group in range(len(gradients.groups)):
            for tensor in gradients.apply(group):
                tensor.clamp_(-self.max_value, self.max_value)


@dataclass
class NoClipping:
    def __call__(self, gradients: Gradients) -> None:
        pass
