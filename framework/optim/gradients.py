"""The gradients of one update, their norm, and the ways to clip them.

The backward pass leaves sums in `.grad`. The true gradient is that sum divided by the batch's weight and the loss
scale. Normalising, unscaling and clipping by norm only change this divisor, and leave the tensors alone. A fused
optimizer then divides in the pass over the gradients that it makes anyway.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from framework.compat.pytorch import flatten_dense_tensors, foreach_div_, foreach_norm
from framework.core.catalog import ParameterInfo
from framework.core.errors import require_positive
from framework.core.tensors import constant, local_tensor
from framework.distributed.world import World
from framework.optim.groups import Group

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


class Gradients:
    """The gradients of all groups, with the divisor that has yet to be applied to each.

    An update calls `measure`, then any clipping, then the optimizers, and then `clear`. A `group` argument is a place
    in `groups`. Where `counts` is given, `measure`, `group_norms`, `clip_groups` and `drop` are collective.

    `dtype` is that of the norms and divisors. `counts` is given where ranks hold different parts of the model. It says
    whether this rank's part of a parameter counts towards a norm, and is true on exactly one holder of each part.
    """

    def __init__(self, groups: list[Group], world: World, dtype: torch.dtype, counts: Callable[[Tensor], bool] | None):
        self.groups = groups
        self.world = world
        self.dtype = dtype
        self.counts = counts
        self.parameters: list[list[nn.Parameter]] = []  # for each group, those that have a gradient
        self.tensors: list[list[Tensor]] = []  # this rank's dense values of those gradients
        self.divisors: list[Tensor | None] = []  # for each group; None once it has been applied
        self.sparse = False  # whether any gradient is sparse
        self.raw_norm = torch.zeros((), dtype=dtype, device=world.device)  # the norm of what is in `.grad`
        self.norm = self.raw_norm  # the norm of the true gradient, before clipping
        self._unclipped_divisor = self._constant(1)
        self._norm_type = 2.0
        parameters = [parameter for group in groups for parameter in group.parameters]
        self._in_own_dtype = all(parameter.grad_dtype == dtype for parameter in parameters)
        self._cpu_norms = _CpuNorms(parameters)

    def _constant(self, value: float) -> Tensor:
        return constant(value, self.dtype, self.world.device)

    def measure(self, divisor: Tensor | float, order: float) -> None:
        """Collect the reduced gradients, whose true values are `.grad / divisor`, and take their norm of this order."""
        divisor = divisor.to(self.dtype) if isinstance(divisor, Tensor) else self._constant(divisor)
        self._unclipped_divisor = divisor
        self.divisors = [divisor] * len(self.groups)
        self._norm_type = order
        self._collect()
        self._measure_norm()

    def _collect(self) -> None:
        self.parameters = []
        self.tensors = []
        self.sparse = False
        for group in self.groups:
            parameters = []
            tensors = []
            for parameter in group.parameters:
                gradient = parameter.grad
                if gradient is None:
                    continue
                if gradient.is_sparse:
                    self.sparse = True
                    parameter.grad = gradient.coalesce()
                    gradient = parameter.grad.values()
                parameters.append(parameter)
                tensors.append(local_tensor(gradient) if self.counts else gradient)
            self.parameters.append(parameters)
            self.tensors.append(tensors)

    def _measure_norm(self) -> None:
        tensors = [tensor for group in range(len(self.groups)) for tensor in self._counted(group)]
        self.raw_norm = self._across_ranks(self._local_norm(tensors))
        self.norm = self.raw_norm / self._unclipped_divisor

    def _counted(self, group: int) -> list[Tensor]:
        if self.counts is None:
            return self.tensors[group]
        pairs = zip(self.parameters[group], self.tensors[group])
        return [tensor for parameter, tensor in pairs if tensor.numel() and self.counts(parameter)]

    def _local_norm(self, tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.zeros((), dtype=self.dtype, device=self.world.device)
        norms: Sequence[Tensor]
        if not self._in_own_dtype:
            tensors = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
            norms = foreach_norm(tensors, self._norm_type, dtype=self.dtype)
        elif self._norm_type == 2 and tensors[0].is_cpu:
            norms = self._cpu_norms(tensors)
        else:
            norms = foreach_norm(tensors, self._norm_type)
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(tuple(norms)), self._norm_type)

    def _across_ranks(self, norms: Tensor) -> Tensor:
        if self.counts is None:
            return norms
        if math.isinf(self._norm_type):  # A maximum over ranks may lose a NaN, but not an infinity.
            return self.world.all_reduce_max(norms.nan_to_num(math.inf, math.inf))
        powers = self.world.all_reduce(norms.double() ** self._norm_type)
        return (powers ** (1 / self._norm_type)).to(self.dtype)

    def below(self, bound: float) -> Tensor:
        """Return, on the device, whether `norm` is below a bound. A NaN is below none."""
        return torch.lt(self.norm, self._constant(bound))

    def group_norms(self) -> Tensor:
        """Return each group's true norm before clipping."""
        norms = torch.stack([self._local_norm(self._counted(group)) for group in range(len(self.groups))])
        return self._across_ranks(norms) / self._unclipped_divisor

    def clip(self, max_norm: float) -> None:
        """Shrink all gradients alike, so that their global norm is at most `max_norm`."""
        self.divisors = [self._clipping_divisor(self.norm, max_norm)] * len(self.groups)

    def clip_groups(self, limits: Mapping[int, float]) -> None:
        """Shrink the gradients of each group in `limits`, so that the group's own norm is at most its limit."""
        norms = self.group_norms()
        for group, limit in limits.items():
            already_applied = self._unclipped_divisor if self.divisors[group] is None else 1
            self.divisors[group] = self._clipping_divisor(norms[group], limit) / already_applied

    def _clipping_divisor(self, norm: Tensor, limit: float) -> Tensor:
        """Return the unclipped divisor times max(1, (norm + epsilon) / limit), in as few operations as possible."""
        excess = torch.add(self._constant(_EPSILON / limit), norm, alpha=1 / limit)
        return excess.clamp_min_(1).mul_(self._unclipped_divisor)

    def apply(self, group: int) -> list[Tensor]:
        """Divide a group's gradients in place, so that `.grad` is true. Return this rank's values of them."""
        divisor = self.divisors[group]
        if divisor is not None and self.tensors[group]:
            foreach_div_(self.tensors[group], divisor)
        self.divisors[group] = None
        return self.tensors[group]

    def drop(self, entries: Collection[ParameterInfo]) -> None:
        """Leave parameters out of this update. Before clipping, this also takes them out of the norm."""
        for entry in entries:
            entry.parameter.grad = None
        self._collect()
        if all(divisor is self._unclipped_divisor for divisor in self.divisors):
            self._measure_norm()

    def divisor_of(self, entry: ParameterInfo) -> Tensor | float:
        """Return what a parameter's `.grad` has yet to be divided by."""
        divisor = next(divisor for group, divisor in zip(self.groups, self.divisors) if group.name == entry.group)
        return 1.0 if divisor is None else divisor

    def scaled(self, entry: ParameterInfo) -> Tensor | None:
        """Return a copy of a parameter's true gradient, as clipped so far."""
        gradient = entry.parameter.grad
        return None if gradient is None else gradient / float(self.divisor_of(entry))

    def clear(self) -> None:
        self.tensors = []
        for group in self.groups:
            for parameter in group.parameters:
                parameter.grad = None


class _CpuNorms:
    """A faster stand-in for `foreach_norm(tensors, 2)` on a CPU. The norms that it returns may each cover several."""

    def __init__(self, parameters: list[nn.Parameter]):
        # For tensors of up to 2**13 numbers, a norm of their own costs more than copying them together.
        small = sum(local_tensor(parameter).numel() for parameter in parameters) <= 2**13 * len(parameters)
        self._joined = 32 if small else 1

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        norms = []
        for start in range(0, len(tensors), self._joined):
            flat = flatten_dense_tensors(tensors[start : start + self._joined])
            # The norm of a long vector takes four times as long as its dot product.
            norms.append(flat.dot(flat).sqrt_() if flat.numel() > 2**15 else torch.linalg.vector_norm(flat))
        return norms


# What the `clipping` setting takes. It is called once in each update, after the norm has been measured.
Clipping = Callable[[Gradients], None]


@dataclass
class ClipNorm:
    """Limit the norm of the whole gradient, as `torch.nn.utils.clip_grad_norm_` does.

    Args:
        max_norm: The largest norm that is left as it is.
        norm_type: The order of the norm, or "inf". The logged `grad_norm` is of this order too.
    """

    max_norm: float = 1.0
    norm_type: float | str = 2.0

    def __post_init__(self) -> None:
        if self.norm_type == "inf":
            self.norm_type = math.inf
        require_positive("clipping.max_norm", self.max_norm)
        require_positive("clipping.norm_type", self.norm_type)

    def __call__(self, gradients: Gradients) -> None:
        gradients.clip(self.max_norm)


class ClipPerGroup(ClipNorm):
    """Limit the norm of each parameter group's gradient by itself.

    Args:
        max_norm: The largest norm of a group that is left as it is.
        norm_type: The order of the norm, or "inf".
    """

    def __call__(self, gradients: Gradients) -> None:
        gradients.clip_groups(dict.fromkeys(range(len(gradients.groups)), self.max_norm))


@dataclass
class ClipValue:
    """Limit each element of the gradient, as `torch.nn.utils.clip_grad_value_` does.

    Args:
        max_value: The largest absolute value that is left as it is.
    """

    max_value: float = 1.0

    def __post_init__(self) -> None:
        require_positive("clipping.max_value", self.max_value)

    def __call__(self, gradients: Gradients) -> None:
        for group in range(len(gradients.groups)):
            for tensor in gradients.apply(group):
                tensor.clamp_(-self.max_value, self.max_value)


@dataclass
class NoClipping:
    """Leave the gradient as it is. Its norm is still logged."""

    def __call__(self, gradients: Gradients) -> None:
        pass
