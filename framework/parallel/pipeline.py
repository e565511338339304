"""Pipeline parallel, on torch's stages and schedules.

torch fixes the shape of what passes between stages, but microbatches differ in size and length. So the
tensors that cross a cut travel end to end in one padded vector, which grows when a batch needs more.
"""

import math
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.utils._pytree import tree_leaves, tree_map_only

from framework.core.errors import require
from framework.core.loss import Task
from framework.distributed.world import World
from framework.parallel.deferred import Deferred, tensor_names
from framework.parallel.fsdp import unshardable
from framework.parallel.options import Parallel
from framework.parallel.sharded import Sharded
from framework.parallel.stages import Stages, even_points
from framework.parallel.strategy import Microbatches


class Pipelined(Sharded):
    def __init__(
        self, model: nn.Module, world: World, options: Parallel, gradient_dtype: torch.dtype | None, blocks: list[str]
    ):
        super().__init__(model, world, options, gradient_dtype)
        ranks, interleaved = self.degrees["pipeline"], options.schedule == "interleaved"
        points = options.split_points or even_points(blocks, ranks * (2 if interleaved else 1))
        require(
            len(points) + 1 == ranks if not interleaved else (len(points) + 1) % ranks == 0,
            f"{len(points)} split points make {len(points) + 1} stages, but the {options.schedule} schedule on "
            f"{ranks} ranks needs {'a multiple of ' * interleaved}{ranks}.",
        )
        self.stages = Stages(model, blocks, [str(point) for point in points], world.device)
        self.mine = range(self.pipeline_stage, self.stages.count, ranks)
        self.min_microbatches = ranks
        self.group = self.mesh["pipeline"].get_group()
        self.wire = torch.float64 if any(p.dtype == torch.float64 for p in model.parameters()) else torch.float32
        self._holders = self._find_holders()
        self.borrowed = {name for name, holders in self._holders.items() if holders[0] != self.pipeline_stage}
        self._tied = self._group_tied()
        self._schedule: Any = None
        self.room = self._count = 0  # what it was built for: the vector's length, and the number of microbatches

    def _find_holders(self) -> dict[str, list[int]]:
        """The pipeline ranks that hold each parameter and buffer. Tied ones can have several."""
        ranks = self.degrees["pipeline"]
        tensors = dict(self.model.named_buffers(remove_duplicate=False))
        tensors |= dict(self.model.named_parameters(remove_duplicate=False))
        users: dict[int, set[int]] = {}
        for stage in range(self.stages.count):
            for name in self.stages.names(stage):
                users.setdefault(id(tensors[name]), set()).add(stage % ranks)
        for name in self.stages.read_directly():
            if not isinstance(tensors[name], nn.Parameter):  # any stage may compute from it
                users[id(tensors[name])] = set(range(ranks))
        unused = {name: {0} if isinstance(t, nn.Parameter) else set(range(ranks)) for name, t in tensors.items()}
        return {name: sorted(users.get(id(tensor), unused[name])) for name, tensor in tensors.items()}

    def _group_tied(self) -> dict[str, Any]:
        """A process group for each parameter that this rank shares with other stages."""
        tied = {name: tuple(self._holders[name]) for name, _ in self.model.named_parameters()}
        lines = self.mesh.mesh.flatten(1).T.tolist()  # the ranks of each pipeline
        groups = {
            holders: dist.new_subgroups_by_enumeration(
                [[line[stage] for stage in holders] for line in lines], self.world.timeout
            )[0]
            for holders in sorted(set(tied.values()))
            if len(holders) > 1
        }
        return {
            name: groups[holders]
            for name, holders in tied.items()
            if holders in groups and self.pipeline_stage in holders
        }

    def _held(self) -> set[str]:
        return {name for name in tensor_names(self.model) if self.pipeline_stage in self._holders[name]}

    def _shard(self, blocks: dict[str, nn.Module]) -> None:
        """Each module that a stage calls is a unit. A parameter that is used outside its module stays whole."""
        modules = {name: module for stage in self.mine for name, module in self.stages.modules(stage).items()}
        holding = Counter(parameter for module in modules.values() for parameter in module.parameters())
        whole = {parameter for parameter, count in holding.items() if count > 1} | unshardable(self.model)
        outside = {*self._tied, *self.stages.read_directly()}
        whole |= {
            parameter for name, parameter in self.model.named_parameters(remove_duplicate=False) if name in outside
        }
        self.units.add({name: module for name, module in modules.items() if set(module.parameters()) - whole}, whole)

    def distribute(self, deferred: Deferred, blocks: dict[str, nn.Module]) -> None:
        super().distribute(deferred, blocks)
        self.description += f" ({self.options.schedule})"

    def _run(self, stage: int, task: Any, batch: Any, vector: Tensor, room: int | None) -> Any:
        """One stage's part of a forward pass: the model's outputs, or the vector for the next stage."""
        inputs = task.inputs(batch)
        received = _unpack(vector, self.stages.shapes(inputs)[stage - 1]) if stage else []
        cut = self.stages.cut(inputs)
        values = cut.run(stage, self.stages.bind(inputs), received, self.model)
        if stage == self.stages.count - 1:
            return values[cut.graph.output_node()]
        crossing = tree_leaves([values[node] for node in cut.crossing[stage]])
        flat = torch.cat([_encode(leaf, self.wire) for leaf in crossing if isinstance(leaf, Tensor)])
        return F.pad(flat, (0, (room or len(flat)) - len(flat)))

    def backward(self, work: Microbatches) -> None:
        self.work, self.batches = work, [work.batch(index) for index in range(work.count)]
        with work.autocast:
            needed = max(
                _length(cut, self.wire) for batch in self.batches for cut in self.stages.shapes(work.task.inputs(batch))
            )
        room, count, ranks = self.room, work.count, self.degrees["pipeline"]
        if self.options.schedule == "interleaved":  # it takes whole rounds; the extra microbatches are empty
            count = math.ceil(count / ranks) * ranks
        if needed > room:
            self.room = math.ceil(needed * 1.25) if room else needed
        if (self.room, count) != (room, self._count):
            self._schedule, self._count = self._build(self.room, count), count
        indices = torch.arange(count)
        first = [torch.zeros(count, device=self.world.device)] if 0 in self.mine else []
        last = {"target": indices} if self.stages.count - 1 in self.mine else {}
        self._schedule.step(*first, index=indices, return_outputs=False, **last)
        self.batches = []
        for index in range(work.count):
            work.done(index)

    def _build(self, room: int, count: int) -> Any:
        device, final = self.world.device, self.stages.count - 1
        vector = torch.zeros(room, dtype=self.wire, device=device, requires_grad=True)
        single = torch.zeros(1, dtype=self.wire, device=device, requires_grad=True)
        stages: list[Any] = [
            PipelineStage(
                _Stage(self, stage),
                stage_index=stage,
                num_stages=final + 1,
                device=device,
                input_args=(vector if stage else torch.zeros(1, device=device),),
                output_args=(single if stage == final else vector,),
                group=self.group,
            )
            for stage in self.mine
        ]
        options: dict[str, Any] = {"loss_fn": lambda root, _: root.sum(), "scale_grads": False}
        if self.options.schedule == "interleaved":
            return ScheduleInterleaved1F1B(stages, count, **options)
        return (ScheduleGPipe if self.options.schedule == "gpipe" else Schedule1F1B)(stages[0], count, **options)

    def reduce(self, weight: Any, flag: bool) -> tuple[Any, bool]:
        reduced = super().reduce(weight, flag)
        for name, group in self._tied.items():
            self.sum_gradients([self.model.get_parameter(name)], group)
        return reduced

    def forward(self, task: Task, batch: Any) -> Any:
        parts: Any = task
        ranks, result = self.degrees["pipeline"], None
        for stage in self.mine:
            length = _length(self.stages.shapes(parts.inputs(batch))[stage - 1], self.wire) if stage else 0
            vector = torch.empty(length, dtype=self.wire, device=self.world.device)
            if stage:
                dist.recv(vector, group=self.group, group_src=(stage - 1) % ranks)
            result = self._run(stage, task, batch, vector, None)
            self.units.end_pass()
            if stage < self.stages.count - 1:
                dist.send(result, group=self.group, group_dst=(stage + 1) % ranks)
        return parts.loss(result, batch) if self.stages.count - 1 in self.mine else None


class _Stage(nn.Module):
    def __init__(self, layout: Pipelined, stage: int):
        super().__init__()
        self.layout, self.stage = layout, stage

    def forward(self, vector: Tensor, index: Tensor) -> Tensor:
        layout, number = self.layout, int(index)
        if number >= len(layout.batches):
            length = 1 if self.stage == layout.stages.count - 1 else layout.room
            return torch.zeros(length, dtype=layout.wire, device=vector.device, requires_grad=True) + vector[0] * 0
        work, batch = layout.work, layout.batches[number]
        with work.autocast:
            result = layout._run(self.stage, work.task, batch, vector, layout.room)
            if self.stage == layout.stages.count - 1:
                root = work.root(number, work.task.loss(result, batch))
                result = layout.units.end_pass(root).to(layout.wire).reshape(1)
            else:
                layout.units.end_pass()
        # A stage may be frozen, or detach what it gets, but the one before still waits for a gradient.
        return (result + vector[:0].sum()).requires_grad_()


def _encode(leaf: Tensor, wire: torch.dtype) -> Tensor:
    """Whole numbers travel as their bits, because a float cannot hold the large ones."""
    if leaf.is_complex() or leaf.is_floating_point():
        return (torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf).flatten().to(wire)
    return leaf.long().flatten().contiguous().view(wire)


def _decode(piece: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        piece = torch.complex(piece[::2], piece[1::2])
    elif not like.is_floating_point():
        piece = piece.detach().clone().view(torch.int64)
    return piece.view(like.shape).to(like.dtype, copy=True)


def _sizes(cut: list[Any], wire: torch.dtype) -> list[int]:
    return [
        leaf.numel() * (1 if leaf.is_floating_point() else 2 if leaf.is_complex() else 8 // wire.itemsize)
        for leaf in tree_leaves(cut)
        if isinstance(leaf, Tensor)
    ]


def _length(cut: list[Any], wire: torch.dtype) -> int:
    return sum(_sizes(cut, wire))


def _unpack(vector: Tensor, cut: list[Any]) -> list[Any]:
    sizes = _sizes(cut, vector.dtype)
    pieces = iter(vector[: sum(sizes)].split(sizes))
    return tree_map_only(Tensor, lambda like: _decode(next(pieces), like), cut)
