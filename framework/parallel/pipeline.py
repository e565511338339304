"""Pipeline parallel, on torch's stages and schedules. In this file, a stage is a part of the model.

torch fixes the shape of what passes between stages, but microbatches differ in size and length. So the tensors that
cross a cut travel end to end in one padded vector, the message, which grows when a batch needs more room.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

from framework.compat.pytorch import tree_leaves, tree_map_only
from framework.core.errors import require
from framework.core.loss import Task, TwoPartTask
from framework.distributed.world import World
from framework.parallel.fsdp import unshardable
from framework.parallel.options import Parallel
from framework.parallel.pipeline_split import SplitModel
from framework.parallel.sharded import ShardedStrategy
from framework.parallel.strategy import Microbatches

_Schedule = Schedule1F1B | ScheduleGPipe | ScheduleInterleaved1F1B
_HEADROOM = 1.25  # A message that has to grow grows by more than it must, so that the schedule is seldom rebuilt.


class PipelineStrategy(ShardedStrategy):
    """Runs stage `s` on pipeline rank `s % ranks`. Within a stage, FSDP and tensor parallel work as without one."""

    def __init__(
        self, model: nn.Module, world: World, options: Parallel, gradient_dtype: torch.dtype | None, blocks: list[str]
    ):
        super().__init__(model, world, options, gradient_dtype)
        self.description += f" ({options.schedule})"
        self._ranks = self._degrees["pipeline"]
        self.min_microbatches = self._ranks
        self._split = SplitModel(model, blocks, _split_points(options, blocks, self._ranks), world.device)
        self._own_stages = range(self.pipeline_stage, self._split.count, self._ranks)
        self._last_stage = self._split.count - 1
        self._group = self.mesh["pipeline"].get_group()
        has_doubles = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        self._message_dtype = torch.float64 if has_doubles else torch.float32
        self._holders = self._find_holders()
        self._held = {name for name, holders in self._holders.items() if self.pipeline_stage in holders}
        self._borrowed = {name for name, holders in self._holders.items() if holders[0] != self.pipeline_stage}
        self._tied_groups = self._make_tied_groups()
        self._schedule: _Schedule | None = None
        self._message_length = 0  # what the schedule was built for
        self._scheduled_count = 0  # the number of microbatches that it was built for
        self._batches: list[Any] = []  # this update's, while `backward` runs

    def _find_holders(self) -> dict[str, tuple[int, ...]]:
        """Return the pipeline ranks that hold each parameter and buffer, by name. A tied one can have several."""
        all_ranks = set(range(self._ranks))
        tensors = dict(self.model.named_buffers(remove_duplicate=False))
        tensors |= dict(self.model.named_parameters(remove_duplicate=False))
        users: dict[Tensor, set[int]] = {}
        for stage in range(self._split.count):
            for name in self._split.tensor_names(stage):
                users.setdefault(tensors[name], set()).add(stage % self._ranks)
        for name in self._split.read_directly():
            if not isinstance(tensors[name], nn.Parameter):  # Any stage may compute from such a buffer.
                users[tensors[name]] = all_ranks
        holders = {}
        for name, tensor in tensors.items():
            if_unused = {0} if isinstance(tensor, nn.Parameter) else all_ranks
            holders[name] = tuple(sorted(users.get(tensor, if_unused)))
        return holders

    def _make_tied_groups(self) -> dict[str, dist.ProcessGroup]:
        """Return a process group for each parameter that this rank shares with other stages, by name. Collective."""
        pipelines = self.mesh.mesh.flatten(1).T.tolist()  # the ranks of each pipeline
        holders_of = {name: self._holders[name] for name, _ in self.model.named_parameters()}
        groups = {
            holders: self.world.new_subgroup([[ranks[place] for place in holders] for ranks in pipelines])
            for holders in sorted(set(holders_of.values()))
            if len(holders) > 1
        }
        return {name: group for name, holders in holders_of.items() if (group := groups.get(holders)) is not None}

    def _shard(self, blocks: dict[str, nn.Module]) -> None:
        """Make a unit of each module that a stage calls. A parameter that is used outside its module stays whole."""
        modules = {name: module for stage in self._own_stages for name, module in self._split.modules(stage).items()}
        holding = Counter(parameter for module in modules.values() for parameter in module.parameters())
        used_elsewhere = {*self._tied_groups, *self._split.read_directly()}
        whole = unshardable(self.model) | {
            parameter
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if holding[parameter] > 1 or name in used_elsewhere
        }
        self._units.add({name: module for name, module in modules.items() if set(module.parameters()) - whole}, whole)

    def backward(self, microbatches: Microbatches) -> None:
        self._microbatches = microbatches
        self._batches = [microbatches.batch(index) for index in range(microbatches.count)]
        with microbatches.autocast:
            cuts = [cut for batch in self._batches for cut in self._split.shapes(microbatches.task.inputs(batch))]
        count = microbatches.count
        if self._options.schedule == "interleaved":  # It takes only whole rounds, so empty microbatches are added.
            count = math.ceil(count / self._ranks) * self._ranks
        schedule = self._schedule_for(count, max(sum(_encoded_sizes(cut, self._message_dtype)) for cut in cuts))
        # torch splits each argument among the microbatches. So a stage gets just an index, and looks up its batch.
        indices = torch.arange(count)
        dummy_input = [torch.zeros(count, device=self.world.device)] if 0 in self._own_stages else []
        dummy_target: dict[str, Any] = {"target": indices} if self._last_stage in self._own_stages else {}
        schedule.step(*dummy_input, index=indices, return_outputs=False, **dummy_target)
        self._batches = []
        for index in range(microbatches.count):
            microbatches.done(index)

    def _schedule_for(self, count: int, needed_length: int) -> _Schedule:
        """Return a schedule for `count` microbatches, which is rebuilt if that has changed or a message is too long."""
        too_short = needed_length > self._message_length
        if too_short:
            self._message_length = math.ceil(needed_length * _HEADROOM) if self._message_length else needed_length
        if self._schedule is None or too_short or count != self._scheduled_count:
            self._schedule = self._build_schedule(count)
            self._scheduled_count = count
        return self._schedule

    def _build_schedule(self, count: int) -> _Schedule:
        device = self.world.device
        message = torch.zeros(self._message_length, dtype=self._message_dtype, device=device, requires_grad=True)
        loss = torch.zeros(1, dtype=self._message_dtype, device=device, requires_grad=True)
        stages: list[Any] = [
            PipelineStage(
                _FunctionModule(partial(self._train_stage, stage)),
                stage_index=stage,
                num_stages=self._split.count,
                device=device,
                input_args=(message if stage else torch.zeros(1, device=device),),
                output_args=(loss if stage == self._last_stage else message,),
                group=self._group,
            )
            for stage in self._own_stages
        ]
        # The last stage has computed the loss already, and the gradients are divided once, after the reduction.
        options: dict[str, Any] = {"loss_fn": lambda loss, _target: loss.sum(), "scale_grads": False}
        if self._options.schedule == "interleaved":
            return ScheduleInterleaved1F1B(stages, count, **options)
        return (ScheduleGPipe if self._options.schedule == "gpipe" else Schedule1F1B)(stages[0], count, **options)

    def _train_stage(self, stage: int, message: Tensor, index: int) -> Tensor:
        """Return one stage's output for one microbatch: the padded message for the next stage, or else the loss."""
        if index >= len(self._batches):  # This is one of the empty microbatches that fill a round.
            length = 1 if stage == self._last_stage else self._message_length
            zeros = torch.zeros(length, dtype=self._message_dtype, device=message.device, requires_grad=True)
            return zeros + message[0] * 0
        microbatches = self._microbatches
        batch = self._batches[index]
        with microbatches.autocast:
            output = self._run_stage(stage, microbatches.task.inputs(batch), message)
            if stage == self._last_stage:
                loss = microbatches.root(index, microbatches.task.loss(output, batch))
                output = self._units.end_training_pass(loss).to(self._message_dtype).reshape(1)
            else:
                output = F.pad(output, (0, self._message_length - len(output)))
                self._units.end_pass()
        # A stage may be frozen, or detach what it gets, but the one before it still waits for a gradient.
        return (output + message[:0].sum()).requires_grad_()

    def _run_stage(self, stage: int, inputs: Any, message: Tensor) -> Any:
        """Run one stage of a forward pass. Return the message for the next stage, or else the model's outputs."""
        received = _decode_message(message, self._split.shapes(inputs)[stage - 1]) if stage else []
        result = self._split.run_stage(stage, inputs, received)
        if stage == self._last_stage:
            return result
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        return torch.cat([_encode(tensor, self._message_dtype) for tensor in tensors])

    def reduce(self, weight: Tensor | float, flag: bool) -> tuple[Tensor, bool]:
        weight, flag = super().reduce(weight, flag)
        for name, group in self._tied_groups.items():
            self._sum_gradients([self.model.get_parameter(name)], group)
        return weight, flag

    def forward(self, task: Task, batch: Any) -> Any:
        task = cast(TwoPartTask, task)
        for stage in self._own_stages:
            cut = self._split.shapes(task.inputs(batch))[stage - 1] if stage else []
            length = sum(_encoded_sizes(cut, self._message_dtype))
            message = torch.empty(length, dtype=self._message_dtype, device=self.world.device)
            if stage:
                dist.recv(message, group=self._group, group_src=(stage - 1) % self._ranks)
            output = self._run_stage(stage, task.inputs(batch), message)
            self._units.end_pass()
            if stage == self._last_stage:
                return task.loss(output, batch)
            dist.send(output, group=self._group, group_dst=(stage + 1) % self._ranks)
        return None


class _FunctionModule(nn.Module):
    """A function of a message and a microbatch's index, as the module that `PipelineStage` asks for."""

    def __init__(self, function: Callable[[Tensor, int], Tensor]):
        super().__init__()
        self._function = function

    def forward(self, message: Tensor, index: Tensor) -> Tensor:
        return self._function(message, int(index))


def _split_points(options: Parallel, blocks: list[str], ranks: int) -> list[str]:
    interleaved = options.schedule == "interleaved"
    points = options.split_points
    if not points:  # The blocks are divided evenly.
        count = 2 * ranks if interleaved else ranks
        problem = f"{count} stages need {count} blocks, not {len(blocks)}. Set parallel.split_points."
        require(len(blocks) >= count, problem)
        points = [blocks[len(blocks) * stage // count] for stage in range(1, count)]
    stages = len(points) + 1
    require(
        stages % ranks == 0 if interleaved else stages == ranks,
        f"{len(points)} split points make {stages} stages, but the {options.schedule} schedule on "
        f"{ranks} ranks needs {'a multiple of ' if interleaved else ''}{ranks}.",
    )
    return [str(point) for point in points]


def _encode(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a tensor as a vector of floats. Integers travel as their bits, because a float cannot hold large ones."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point():
        return tensor.flatten().to(dtype)
    return tensor.long().flatten().contiguous().view(dtype)


def _encoded_sizes(cut: list[Any], dtype: torch.dtype) -> list[int]:
    """Return the length that `_encode` gives each tensor that crosses a cut."""
    sizes = []
    for leaf in tree_leaves(cut):
        if not isinstance(leaf, Tensor):
            continue
        if leaf.is_floating_point():
            sizes.append(leaf.numel())
        elif leaf.is_complex():
            sizes.append(2 * leaf.numel())
        else:
            sizes.append(leaf.numel() * torch.int64.itemsize // dtype.itemsize)
    return sizes


def _decode(piece: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        piece = torch.complex(piece[::2], piece[1::2])
    elif not like.is_floating_point():
        piece = piece.detach().clone().view(torch.int64)
    return piece.view(like.shape).to(like.dtype, copy=True)


def _decode_message(message: Tensor, cut: list[Any]) -> list[Any]:
    """Return the values that cross a cut, with the message's numbers in place of its fake tensors."""
    sizes = _encoded_sizes(cut, message.dtype)
    pieces = iter(message[: sum(sizes)].split(sizes))
    return tree_map_only(Tensor, lambda like: _decode(next(pieces), like), cut)
