"""Layouts in which ranks hold different parts of the model: FSDP, HSDP and tensor parallel."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from framework.core.errors import RunError
from framework.core.loss import Task
from framework.core.tensors import flatten, is_sharded, local, scatter
from framework.distributed.world import World, polite_threads
from framework.parallel.deferred import Deferred, tensor_names
from framework.parallel.fsdp import Units, unshardable, uses
from framework.parallel.options import AXES, Parallel
from framework.parallel.replicated import on_device, sparse_parameters, sum_gradient, sum_with_flag
from framework.parallel.strategy import Holder, Microbatches, ParallelStrategy
from framework.parallel.tensor import divide_layers

_SMALLEST_BLOCK = 2**16  # parameters; a smaller block that was not asked for is gathered with the rest
_MOST_CHECKS = 10  # steps; behind a layer that starts at zero, the first gradients are zero and show nothing

_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # public from torch 2.14


class Sharded(ParallelStrategy):
    lockstep = True

    def __init__(self, model: nn.Module, world: World, options: Parallel, gradient_dtype: torch.dtype | None):
        super().__init__(model, world)
        self.options, self.degrees, self.gradient_dtype = options, options.degrees(world.size), gradient_dtype
        with polite_threads():
            self.mesh = init_device_mesh(world.device.type, tuple(self.degrees.values()), mesh_dim_names=AXES)
        for axis in AXES:  # a mesh's groups would wait for torch's default of half an hour
            _set_timeout(world.timeout, self.mesh.get_group(axis))
        self.place = {axis: self.mesh.get_local_rank(axis) for axis in AXES}
        self.description = " × ".join(f"{axis} {degree}" for axis, degree in self.degrees.items() if degree > 1)
        self.data_ranks = self.reduction_divisor = self.degrees["replicate"] * self.degrees["shard"]
        self.data_rank = self.place["replicate"] * self.degrees["shard"] + self.place["shard"]
        self.pipeline_stage = self.place["pipeline"]
        self.reports_loss = self.place["tensor"] == 0 and self.pipeline_stage == self.degrees["pipeline"] - 1
        lines = self.mesh.mesh.movedim(-1, 1).reshape(-1, self.data_ranks).tolist()
        self.data_group = dist.new_subgroups_by_enumeration(lines, world.timeout)[0]
        data_mesh = self.mesh["replicate", "shard"] if self.degrees["replicate"] > 1 else self.mesh["shard"]
        self.units = Units(world, data_mesh, lines, gradient_dtype)
        self.holder = Holder(model)
        self.borrowed: set[str] = set()  # tied parameters that an earlier pipeline stage holds too
        self._summed: set[str] = set()
        self._checks_left = 0  # of the tensor plan

    def distribute(self, deferred: Deferred, blocks: dict[str, nn.Module]) -> None:
        if self.degrees["tensor"] > 1:
            self._summed = divide_layers(self.model, self.mesh["tensor"], self.options.plan)
        if self.data_ranks > 1:
            self._shard(blocks)
        deferred.materialise(self.world.device, self._held())
        self._names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._sparse = sparse_parameters(self.model)
        self.counts = {p for p, name in self._names.items() if self.owns(name, p)}.__contains__
        for parameter in self._names if self.gradient_dtype else ():
            if "shard" not in _axes(parameter):
                parameter.grad_dtype = self.gradient_dtype

    def _held(self) -> set[str]:
        return tensor_names(self.model)

    def _shard(self, blocks: dict[str, nn.Module]) -> None:
        least = _SMALLEST_BLOCK if self.options.blocks is None else 0
        whole, everywhere = unshardable(self.model), uses([self.model])

        def is_unit(block: nn.Module) -> bool:
            own = uses([block])
            return sum(p.numel() for p in own) >= least and all(everywhere[p] == n for p, n in own.items())

        # A block that shares a parameter with another part goes into the root. FSDP takes inner blocks first.
        self.units.add({name: block for name, block in reversed(blocks.items()) if is_unit(block)}, whole)
        self.units.add_root(self.holder, whole)

    def begin_stage(self, *, overlap: bool) -> None:
        self.units.follow_freezing()
        self._checks_left = _MOST_CHECKS if self.degrees["tensor"] > 1 else 0

    def backward(self, work: Microbatches) -> None:
        for index in range(work.count):
            self.holder(partial(self._root, work, index)).backward()
            work.done(index)

    def _root(self, work: Microbatches, index: int) -> Tensor:
        return self.units.end_pass(self.loss(work, index))

    def reduce(self, weight: Any, flag: bool) -> tuple[Any, bool]:
        # FSDP has reduced what it shards, with zeros where this rank had no gradient.
        marks = [p in self.units.used if "shard" in _axes(p) else p.grad is not None for p in self._names]
        self.units.used.clear()
        reached = self.units.take_reached() if self.degrees["pipeline"] == 1 else []  # stages follow one trace
        packed = on_device([weight if self.reports_loss else 0, *marks, *reached], self.world.device)
        packed, flag = sum_with_flag(self.world, packed, flag)
        if not all(mark or p.is_meta or not p.requires_grad for p, mark in zip(self._names, marks)):
            self.units.check_reached(reached, (packed[1 + len(marks) :] / self.world.size).tolist())
            self._settle_unused(packed[1:].tolist())
        self._sum_whole([p for p in self._names if p.requires_grad and not p.is_meta and "shard" not in _axes(p)])
        if self._checks_left:
            self._verify_plan()
        return packed[0], flag

    def _settle_unused(self, marks: list[float]) -> None:
        """A parameter has a gradient on every rank that holds it, or on none."""
        for parameter, anywhere in zip(self._names, marks):
            if not anywhere:
                parameter.grad = None
            elif parameter.grad is None and not parameter.is_meta and parameter not in self._sparse:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)

    def _sum_whole(self, parameters: list[nn.Parameter]) -> None:
        """Reduce the gradients that FSDP does not."""
        if self.data_ranks > 1:
            self.sum_gradients(parameters, self.data_group)
            for parameter in parameters:
                if parameter.grad is not None:
                    local(parameter.grad).div_(self.data_ranks)
        if self._summed:
            partial_sums = (parameter for parameter, name in self._names.items() if name in self._summed)
            self.sum_gradients(partial_sums, self.mesh.get_group("tensor"))

    def sum_gradients(self, parameters: Iterable[nn.Parameter], group: Any) -> None:
        """Dense gradients travel in one message for each dtype."""
        alike: dict[torch.dtype, list[Tensor]] = {}
        for parameter in parameters:
            if parameter in self._sparse:
                sum_gradient(parameter, group)
            elif parameter.grad is not None:
                alike.setdefault(parameter.grad.dtype, []).append(local(parameter.grad))
        for gradients in alike.values():
            flat = flatten(gradients)
            dist.all_reduce(flat, group=group)
            scatter(flat, gradients)

    def _verify_plan(self) -> None:
        """A whole parameter between a colwise and a rowwise layer gets only a part of its gradient."""
        norms = {
            name: float(local(parameter.grad).to_dense().norm())
            for parameter, name in self._names.items()
            if parameter.grad is not None and "tensor" not in _axes(parameter)
        }
        views = self.world.all_gather_object(((self.pipeline_stage, self.data_rank), norms))
        seen = [norm for _, theirs in views for norm in theirs.values()]
        if not all(norm < torch.inf for norm in seen):  # a step that overflowed shows nothing
            return
        self._checks_left = 0 if all(seen) else self._checks_left - 1
        first: dict[Any, dict[str, float]] = {}
        for peers, theirs in views:
            for name, norm in reversed(first.setdefault(peers, theirs).items()):
                if abs(theirs.get(name, 0.0) - norm) > 1e-3 * norm:
                    raise RunError(
                        f"Under parallel.plan, the gradient of {name} differs between ranks. If it acts between a "
                        "colwise and a rowwise layer, give its module the style summed; otherwise pair those layers."
                    )

    def forward(self, task: Task, batch: Any) -> Any:
        result = self.holder(partial(task, self.model, batch))
        self.units.end_pass()
        return result

    def reshard(self) -> None:
        self.units.reshard()

    def broadcast(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, group=self.data_group, group_src=0)
        return tensor

    def owns(self, name: str, tensor: Tensor) -> bool:
        divided = _axes(tensor)
        first = all(self.place[axis] == 0 for axis in ("replicate", "shard", "tensor") if axis not in divided)
        return first and name not in self.borrowed


def _axes(tensor: Any) -> set[str]:
    """The axes of the mesh along which a tensor is divided."""
    if not is_sharded(tensor):
        return set()
    pairs = zip(tensor.device_mesh.mesh_dim_names, tensor.placements)
    return {axis for axis, placement in pairs if not placement.is_replicate()}
