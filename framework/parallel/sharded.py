"""The strategy for ranks that hold different parts of the model: FSDP, HSDP, tensor parallel and their mixtures."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from framework.core.catalog import find_modules
from framework.core.errors import ConfigError, RunError, require
from framework.core.loss import Task
from framework.core.tensors import flatten, is_sharded, local_tensor, unflatten_into
from framework.distributed.world import World
from framework.parallel.deferred import DeferredModel, tensor_names
from framework.parallel.fsdp import FSDPUnits, count_names, unshardable
from framework.parallel.options import AXES, Parallel
from framework.parallel.replicated import sparse_parameters, sum_gradient, sum_weight
from framework.parallel.strategy import Microbatches, ParallelStrategy, TaskModule

_SMALLEST_UNIT = 2**16  # parameters; a smaller block that the user did not name is gathered with the rest
_MOST_CHECKED_STEPS = 10  # Behind a layer that starts at zero, the first gradients are zero and show nothing.


class ShardedStrategy(ParallelStrategy):
    """Runs a model on a device mesh with the `AXES`. Call `distribute` before anything else."""

    lockstep = True

    def __init__(self, model: nn.Module, world: World, options: Parallel, gradient_dtype: torch.dtype | None):
        super().__init__(model, world)
        self._options = options
        self._degrees = options.degrees(world.size)
        self._gradient_dtype = gradient_dtype
        self.mesh = world.new_mesh(self._degrees)
        self._coordinates = {axis: self.mesh.get_local_rank(axis) for axis in AXES}

        self.description = " × ".join(f"{axis} {degree}" for axis, degree in self._degrees.items() if degree > 1)
        self.data_ranks = self._degrees["replicate"] * self._degrees["shard"]
        self.data_rank = self._coordinates["replicate"] * self._degrees["shard"] + self._coordinates["shard"]
        self.reduction_divisor = self.data_ranks  # FSDP takes the mean.
        self.pipeline_stage = self._coordinates["pipeline"]
        self.reports_loss = self._coordinates["tensor"] == 0 and self.pipeline_stage == self._degrees["pipeline"] - 1

        # Each list has the ranks with the same pipeline and tensor coordinates, which reduce with each other.
        data_peers = self.mesh.mesh.movedim(-1, 1).reshape(-1, self.data_ranks).tolist()
        self._data_group = world.new_subgroup(data_peers)
        data_mesh = self.mesh["replicate", "shard"] if self._degrees["replicate"] > 1 else self.mesh["shard"]
        self._units = FSDPUnits(data_mesh, world.new_subgroup(data_peers, "gloo"), gradient_dtype)
        self._task_module = TaskModule(model)
        self._plan_checks_left = 0
        self._held = tensor_names(model)  # the parameters and buffers that this rank holds at least a part of
        self._borrowed: set[str] = set()  # the tied tensors that an earlier pipeline stage holds too
        self._summed: set[str] = set()  # the parameters to which the tensor plan gives the style `summed`

    def distribute(self, deferred: DeferredModel, blocks: dict[str, nn.Module]) -> None:
        """Divide the model while it is on the meta device, and then give this rank's parts their values."""
        if self._degrees["tensor"] > 1:
            self._summed = _apply_plan(self.model, self.mesh["tensor"], self._options.plan)
        if self.data_ranks > 1:
            self._shard(blocks)
        deferred.materialise(self.world.device, self._held)
        self._names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._sparse = sparse_parameters(self.model)
        self._fsdp_parameters = {parameter for parameter in self._names if "shard" in _divided_axes(parameter)}
        self.counts = {parameter for parameter, name in self._names.items() if self.owns(name, parameter)}.__contains__
        if self._gradient_dtype:
            for parameter in self._names.keys() - self._fsdp_parameters:
                parameter.grad_dtype = self._gradient_dtype

    def groups_used_by_model(self) -> list[dist.ProcessGroup | None]:
        """Return the process groups that the model needs to be called, or to have its weights gathered."""
        return [*self.mesh.get_all_groups(), self._units.host_group]

    def _shard(self, blocks: dict[str, nn.Module]) -> None:
        smallest = _SMALLEST_UNIT if self._options.blocks is None else 0
        names_in_model = count_names(self.model)
        units = {}
        for name, block in reversed(blocks.items()):  # FSDP must be given inner blocks first.
            names_in_block = count_names(block)
            shares_parameter = any(names_in_model[parameter] != count for parameter, count in names_in_block.items())
            if not shares_parameter and sum(parameter.numel() for parameter in names_in_block) >= smallest:
                units[name] = block
        whole = unshardable(self.model)
        self._units.add(units, whole)
        self._units.shard(self._task_module, whole)  # The rest stays gathered from the forward to the backward pass.

    def begin_stage(self, *, overlap: bool) -> None:
        self._units.refresh_requires_grad()
        if self._degrees["tensor"] > 1:
            self._plan_checks_left = _MOST_CHECKED_STEPS  # Other parameters may be trainable in this stage.

    def backward(self, microbatches: Microbatches) -> None:
        for index in range(microbatches.count):
            self._task_module(partial(self._loss, microbatches, index)).backward()
            microbatches.done(index)

    def _loss(self, microbatches: Microbatches, index: int) -> Tensor:
        return self._units.end_training_pass(super()._loss(microbatches, index))

    def reduce(self, weight: Tensor | float, flag: bool) -> tuple[Tensor, bool]:
        # FSDP has reduced what it shards, with zeros where this rank had no gradient. So ranks compare what they used.
        used_under_fsdp, reductions = self._units.take_usage()
        if self._degrees["pipeline"] > 1:  # Stages follow one trace, so their ranks cannot differ.
            reductions = []
        used = [
            parameter in used_under_fsdp if parameter in self._fsdp_parameters else parameter.grad is not None
            for parameter in self._names
        ]
        weight, sums, flag = sum_weight(self.world, weight if self.reports_loss else 0, [*used, *reductions], flag)
        if any(_trains_here(parameter) and not is_used for parameter, is_used in zip(self._names, used)):
            # Only a rank that lacks a gradient has to wait for the device.
            users, total_reductions = sums.split([len(used), len(reductions)])
            self._units.check_reductions(reductions, (total_reductions / self.world.size).tolist())
            self._agree_on_unused(users.tolist())
        self._reduce_outside_fsdp()
        if self._plan_checks_left:
            self._check_plan()
        return weight, flag

    def _agree_on_unused(self, users: list[float]) -> None:
        """Give a parameter a gradient on every rank that holds it, or on none, given how many ranks used each."""
        for parameter, count in zip(self._names, users):
            if not count:
                parameter.grad = None
            elif parameter.grad is None and not parameter.is_meta and parameter not in self._sparse:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)

    def _reduce_outside_fsdp(self) -> None:
        """Average over data ranks the gradients that FSDP does not, and add up those of the style `summed`."""
        if self.data_ranks > 1:
            parameters = [each for each in self._names if _trains_here(each) and each not in self._fsdp_parameters]
            self._sum_gradients(parameters, self._data_group)
            for parameter in parameters:
                if parameter.grad is not None:
                    local_tensor(parameter.grad).div_(self.data_ranks)
        if self._summed:
            summed = (parameter for parameter, name in self._names.items() if name in self._summed)
            self._sum_gradients(summed, self.mesh.get_group("tensor"))

    def _sum_gradients(self, parameters: Iterable[nn.Parameter], group: dist.ProcessGroup | None) -> None:
        """Sum gradients over a group. The dense ones travel in one message for each dtype."""
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in parameters:
            if parameter in self._sparse:
                sum_gradient(parameter, group)
            elif parameter.grad is not None:
                by_dtype.setdefault(parameter.grad.dtype, []).append(local_tensor(parameter.grad))
        for gradients in by_dtype.values():
            flat = flatten(gradients)
            dist.all_reduce(flat, group=group)
            unflatten_into(flat, gradients)

    def _check_plan(self) -> None:
        """Raise unless the parameters that the tensor plan leaves whole get the same gradient on all its ranks.

        One that acts between a colwise and a rowwise layer gets only a part of its gradient, and nothing else shows it.
        """
        own_norms = {
            name: float(local_tensor(parameter.grad).to_dense().norm())
            for parameter, name in self._names.items()
            if parameter.grad is not None and "tensor" not in _divided_axes(parameter)
        }
        peers = (self.pipeline_stage, self.data_rank)  # This is the same on the ranks that divide the same layers.
        gathered = self.world.all_gather_object((peers, own_norms))
        all_norms = [norm for _, norms in gathered for norm in norms.values()]
        if not all(norm < torch.inf for norm in all_norms):  # A step that overflowed shows nothing.
            return
        self._plan_checks_left = 0 if all(all_norms) else self._plan_checks_left - 1
        first_of_peers: dict[tuple[int, int], dict[str, float]] = {}
        for peers, norms in gathered:
            # The fault spreads backwards, so the last parameter that differs is the one to name.
            for name, expected in reversed(first_of_peers.setdefault(peers, norms).items()):
                if abs(norms.get(name, 0.0) - expected) > 1e-3 * expected:
                    raise RunError(
                        f"Under parallel.plan, the gradient of {name} differs between ranks. If it acts between a "
                        "colwise and a rowwise layer, give its module the style summed; otherwise pair those layers."
                    )

    def forward(self, task: Task, batch: Any) -> Any:
        result = self._task_module(partial(task, self.model, batch))
        self._units.end_pass()
        return result

    def reshard(self) -> None:
        self._units.reshard()

    def broadcast(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, group=self._data_group, group_src=0)
        return tensor

    def owns(self, name: str, tensor: Tensor) -> bool:
        # Of the ranks that hold the same part, the first one owns it.
        copied_axes = {"replicate", "shard", "tensor"} - _divided_axes(tensor)
        return all(self._coordinates[axis] == 0 for axis in copied_axes) and name not in self._borrowed


def _trains_here(parameter: nn.Parameter) -> bool:
    """Return whether a parameter is trainable, and not held by another pipeline stage alone."""
    return parameter.requires_grad and not parameter.is_meta


def _divided_axes(tensor: Tensor) -> set[str]:
    """Return the axes of the mesh along which ranks hold different parts of a tensor."""
    if not isinstance(tensor, DTensor):
        return set()
    placements = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements)
    return {axis for axis, placement in placements if not placement.is_replicate()}


def _apply_plan(model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, str | None]) -> set[str]:
    """Divide the layers that the plan names. Return the names of the tensors that have the style `summed`."""
    tied = {parameter for parameter, count in count_names(model).items() if count > 1}
    summed: set[str] = set()
    for pattern, style in plan.items():
        if not style:
            continue
        for name, module in find_modules(model, pattern, "parallel.plan").items():
            if style == "summed":
                summed |= tensor_names(module, name)
            else:
                _divide(module, f"parallel.plan: {name}", style, mesh, tied)
    return summed


def _divide(layer: nn.Module, where: str, style: str, mesh: DeviceMesh, tied: set[nn.Parameter]) -> None:
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise ConfigError(f"{where} is not a Linear or an Embedding.")
    require(not is_sharded(layer.weight), f"{where} is named twice.")
    require(not getattr(layer, "sparse", False), f"{where} has sparse gradients, so it cannot be divided.")
    require(layer.weight not in tied, f"{where} shares its weight with another layer, so it cannot be divided.")
    is_embedding = isinstance(layer, nn.Embedding)
    inputs, outputs = layer.weight.shape if is_embedding else reversed(layer.weight.shape)
    torch_style: ParallelStyle
    if style.startswith("colwise"):
        width = outputs
        torch_style = ColwiseParallel(output_layouts=Replicate() if style == "colwise_gathered" else None)
    else:
        width = inputs
        takes_whole_input = style == "rowwise_scattered" or is_embedding
        torch_style = RowwiseParallel(input_layouts=Replicate() if takes_whole_input else None)
    require(width % mesh.size() == 0, f"{where} has a width of {width}, which {mesh.size()} does not divide.")
    frozen = [name for name, parameter in layer.named_parameters() if not parameter.requires_grad]
    parallelize_module(layer, mesh, torch_style, src_data_rank=None)
    for name in frozen:  # torch has made new parameters, which may all be trainable.
        layer.get_parameter(name).requires_grad_(False)
