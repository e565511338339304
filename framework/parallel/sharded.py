"""Layouts in which ranks hold different parts of the model: FSDP, HSDP and tensor parallel."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from framework.core.errors import RunError
from framework.core.loss import Task
from framework.core.trees import is_sharded, local
from framework.distributed.world import World
from framework.parallel.deferred import Deferred, tensor_names
from framework.parallel.layout import Holder, Layout, Work
from framework.parallel.options import AXES, DDP
from framework.parallel.replicated import on_device, sparse_parameters, sum_gradient, sum_with_flag
from framework.parallel.tensor import divide_layers

_SMALLEST_BLOCK = 2**16  # parameters; a smaller block that was not asked for is gathered with the rest


class Sharded(Layout):
    lockstep = True

    def __init__(self, model: nn.Module, world: World, options: DDP, reduce_dtype: torch.dtype | None):
        super().__init__(model, world)
        self.options, self.degrees = options, options.degrees(world.size)
        self.mesh = init_device_mesh(world.device.type, tuple(self.degrees.values()), mesh_dim_names=AXES)
        self.place = {axis: self.mesh.get_local_rank(axis) for axis in AXES}
        self.description = " × ".join(f"{axis} {degree}" for axis, degree in self.degrees.items() if degree > 1)
        self.data_ranks = self.averages = self.degrees["replicate"] * self.degrees["shard"]
        self.data_rank = self.place["replicate"] * self.degrees["shard"] + self.place["shard"]
        self.stage = self.place["pipeline"]
        self.reports = self.place["tensor"] == 0 and self.stage == self.degrees["pipeline"] - 1
        self.data_group = self.mesh["replicate", "shard"]._flatten("data").get_group()
        self.counts = lambda parameter: self.writes(self._names[parameter], parameter)
        self.holder = Holder(model)
        self.borrowed: set[str] = set()  # tied parameters that an earlier pipeline stage holds too
        self._policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        self._units: list[Any] = []
        self._summed: set[str] = set()
        self._used: set[nn.Parameter] = set()
        self._verified = False

    def distribute(self, deferred: Deferred, blocks: dict[str, nn.Module]) -> None:
        if self.degrees["tensor"] > 1:
            self._summed = divide_layers(self.model, self.mesh["tensor"], self.options.plan)
        if self.data_ranks > 1:
            self._shard(blocks)
        deferred.materialise(self.world.device, self._held())
        self._names = {p: name for name, p in self.model.named_parameters() if not p.is_meta}

    def _held(self) -> set[str]:
        return tensor_names(self.model)

    def _shard(self, blocks: dict[str, nn.Module]) -> None:
        least = _SMALLEST_BLOCK if self.options.blocks is None else 0
        large = [block for block in blocks.values() if sum(p.numel() for p in block.parameters()) >= least]
        self._shard_units(large, self.holder, set())

    def _shard_units(self, units: list[nn.Module], rest: nn.Module | None, whole: set[nn.Parameter]) -> None:
        """Parameters that FSDP cannot take stay whole, and `reduce` sums their gradients."""
        whole = whole | sparse_parameters(self.model) | {p for p in self.model.parameters() if p.ndim == 0}
        uses = _uses(self.model)
        usual = Counter(parameter.dtype for parameter in self.model.parameters()).most_common(1)[0][0]
        # A unit must have one dtype, and all the uses of its tied parameters.
        odd = [m for m in self.model.modules() if any(p.dtype != usual for p in m.parameters(recurse=False))]
        held = self._held()
        odd = [
            m for name, m in self.model.named_modules() if m in odd and m not in units and tensor_names(m, name) <= held
        ]
        closed = [unit for unit in [*odd, *units] if all(uses[p] == n for p, n in _uses(unit).items() if rest)]
        mesh = self.mesh["replicate", "shard"] if self.degrees["replicate"] > 1 else self.mesh["shard"]
        if rest is None:
            seen = Counter(parameter for unit in units for parameter in unit.parameters())
            whole |= {parameter for parameter, count in seen.items() if count > 1}
        for unit in [*closed, *([rest] if rest else [])]:
            options: dict[str, Any] = {} if unit is rest else {"reshard_after_forward": True}
            sharded = fully_shard(unit, mesh=mesh, mp_policy=self._policy, ignored_params=whole, **options)
            self._units.append(sharded)
            if group := sharded._get_fsdp_state()._fsdp_param_group:
                group.post_backward = partial(self._fill_unused, group, group.post_backward)  # type: ignore[method-assign]

    def _fill_unused(self, group: Any, post_backward: Any, *args: Any) -> None:
        """FSDP reduces only the gradients that this rank has, so ranks that differ would mix them up."""
        for each in group.fsdp_params if group.is_unsharded else ():
            parameter = each.unsharded_param
            if parameter.grad is not None:
                self._used.add(each.sharded_param)
            elif parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        post_backward(*args)

    def begin_stage(self, *, overlap: bool) -> None:
        for unit in self._units:  # FSDP notes at its first pass which parameters are trainable
            if group := unit._get_fsdp_state()._fsdp_param_group:
                group._init_mp_dtypes()
                for each in group.fsdp_params:
                    if hasattr(each, "_unsharded_param"):
                        each._unsharded_param.requires_grad_(each.sharded_param.requires_grad)

    def backward(self, work: Work) -> None:
        for index in range(work.count):
            self.holder(partial(self.loss, work, index)).backward()
            work.done(index)

    def reduce(self, weight: Any, flag: bool) -> tuple[Any, bool]:
        self._names = {p: name for name, p in self.model.named_parameters() if not p.is_meta}
        everything = list(self.model.parameters())
        for parameter in self._trainable():
            if self.data_ranks > 1 and "shard" not in _axes(parameter):
                self._average_whole(parameter)
            if self._names[parameter] in self._summed and parameter.grad is not None:
                dist.all_reduce(local(parameter.grad), group=self.mesh["tensor"].get_group())
            if "shard" not in _axes(parameter) and parameter.grad is not None:
                self._used.add(parameter)
        marks = [parameter in self._used for parameter in everything]
        packed, flag = sum_with_flag(
            self.world, on_device([weight if self.reports else 0, *marks], self.world.device), flag
        )
        if any(parameter not in self._used for parameter in self._trainable()):
            for parameter, mark in zip(everything, packed[1:].tolist()):
                if not mark:
                    parameter.grad = None
                elif parameter.grad is None and not parameter.is_meta:
                    parameter.grad = torch.zeros_like(parameter)
        self._used.clear()
        if self.degrees["tensor"] > 1 and not self._verified:
            self._verify_plan()
        return packed[0], flag

    def _trainable(self) -> Iterable[nn.Parameter]:
        return (parameter for parameter in self._names if parameter.requires_grad)

    def _average_whole(self, parameter: nn.Parameter) -> None:
        sum_gradient(parameter, self.data_group)
        if parameter.grad is not None:
            parameter.grad /= self.data_ranks

    def _verify_plan(self) -> None:
        """A whole parameter between a colwise and a rowwise layer gets only a part of its gradient."""
        whole = [p for p in self._trainable() if "tensor" not in _axes(p) and p.grad is not None]
        norms = {self._names[p]: float(local(p.grad).norm()) for p in whole}  # type: ignore[arg-type]
        views = self.world.gather(((self.stage, self.data_rank), norms))
        self._verified = True
        first: dict[Any, dict[str, float]] = {}
        for peers, theirs in views:
            for name, norm in reversed(first.setdefault(peers, theirs).items()):
                if abs(theirs.get(name, 0.0) - norm) > 1e-3 * norm:
                    raise RunError(
                        f"Under parallel.plan, the gradient of {name} differs between ranks. If it acts between a "
                        "colwise and a rowwise layer, give its module the style summed; otherwise pair those layers."
                    )

    def forward(self, task: Task, batch: Any) -> Any:
        return self.holder(partial(task, self.model, batch))

    def rest(self) -> None:
        for unit in self._units:
            unit.reshard()

    def share(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, group=self.data_group, group_src=0)
        return tensor

    def writes(self, name: str, tensor: Tensor) -> bool:
        divided = _axes(tensor)
        first = all(self.place[axis] == 0 for axis in ("replicate", "shard", "tensor") if axis not in divided)
        return first and name not in self.borrowed


def _axes(tensor: Any) -> set[str]:
    """The axes of the mesh along which a tensor is divided."""
    if not is_sharded(tensor):
        return set()
    pairs = zip(tensor.device_mesh.mesh_dim_names, tensor.placements)
    return {axis for axis, placement in pairs if not placement.is_replicate()}


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
