"""Data parallel, in which every rank holds the whole model, and the reductions that other strategies share with it."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from framework.compat.pytorch import foreach_copy_
from framework.compat.torch_distributed import hide_buffers_from_ddp
from framework.distributed.world import World
from framework.parallel.strategy import Microbatches, ParallelStrategy, TaskModule


class ReplicatedStrategy(ParallelStrategy):
    """Sums the gradients of whole models, in one of two ways.

    Gradients that fill several buckets go through torch's DDP, which sends them during the backward pass. With one
    bucket there is nothing to overlap, so a `FlatBucket` sends gradients, weight and flag in a single message, where
    DDP would need three. That way also serves what DDP cannot take: a model with sparse gradients, or with gradients
    of another dtype than their weights.
    """

    def __init__(self, model: nn.Module, world: World, bucket_mb: float):
        super().__init__(model, world)
        self.description = f"DDP on {world.size} ranks"
        self.data_rank = world.rank
        self.data_ranks = world.size
        self._bucket_mb = bucket_mb
        self._reducer: DistributedDataParallel | FlatBucket | None = None
        self._overlap = False
        self._sending = False  # whether DDP has begun to send this update's gradients

    def begin_stage(self, *, overlap: bool) -> None:
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        sparse = sparse_parameters(self.model)
        large = sum(parameter.nbytes for parameter in trainable) > self._bucket_mb * 2**20
        self._overlap = overlap
        self._reducer = None  # The earlier stage's hooks and buffers must go before the new ones come.
        if large and not sparse and all(parameter.grad_dtype == parameter.dtype for parameter in trainable):
            self._reducer = self._wrap_in_ddp(trainable[0])
            self.reduction_divisor = self.world.size
        else:
            self._reducer = FlatBucket(trainable, sparse, self.world)
            self.reduction_divisor = 1

    def _wrap_in_ddp(self, like: Tensor) -> DistributedDataParallel:
        module = _AnchoredTaskModule(self.model, like)
        hide_buffers_from_ddp(module)  # The update shares them itself, through `broadcast`.
        # Without find_unused_parameters, DDP rebuilds its buckets after one step. That changes the order of
        # summation, so a resumed run would differ from an uninterrupted one.
        return DistributedDataParallel(
            module,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            bucket_cap_mb=self._bucket_mb,
            init_sync=False,
        )

    def backward(self, microbatches: Microbatches) -> None:
        self._sending = False
        for index in range(microbatches.count):
            if isinstance(self._reducer, DistributedDataParallel) and self._overlap and index == microbatches.count - 1:
                root = self._reducer(partial(self._loss, microbatches, index))
                self._sending = True
                root.backward()
            else:  # A pass that bypasses the DDP wrapper only accumulates.
                microbatches.backpropagate(index, self._run_task(microbatches, index))
            microbatches.done(index)

    @property
    def recoverable(self) -> bool:
        return not self._sending

    def reduce(self, weight: Tensor | float, flag: bool) -> tuple[Tensor, bool]:
        assert self._reducer is not None
        if isinstance(self._reducer, FlatBucket):
            return self._reducer.all_reduce(weight, flag)
        if not self._sending:  # An empty pass makes DDP send what has been accumulated.
            self._reducer(lambda: 0).backward()
        self._sending = False
        total_weight, _, flag = sum_weight(self.world, weight, [], flag)
        return total_weight, flag

    def broadcast(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, 0)
        return tensor

    def owns(self, name: str, tensor: Tensor) -> bool:
        # All ranks have the same tensors, so they share the work of saving.
        return zlib.crc32(name.encode()) % self.world.size == self.world.rank


class _AnchoredTaskModule(TaskModule):
    """Adds to the loss a parameter that is always zero, because DDP reduces only if some parameter gets a gradient."""

    def __init__(self, model: nn.Module, like: Tensor):
        super().__init__(model)
        self.anchor = nn.Parameter(like.new_zeros(()))

    def forward(self, compute: Callable[[], Any]) -> Tensor:
        self.anchor.grad = None
        return compute() + self.anchor


class FlatBucket:
    """One buffer with all dense gradients, a 1 for each that this rank has, the weight and the flag.

    The gradients of the `sparse` parameters travel separately.
    """

    def __init__(self, parameters: list[nn.Parameter], sparse: set[nn.Parameter], world: World):
        self._dense = [parameter for parameter in parameters if parameter not in sparse]
        self._sparse = [parameter for parameter in parameters if parameter in sparse]
        self._world = world
        dtype = torch.float32
        for parameter in self._dense:
            dtype = torch.promote_types(dtype, parameter.dtype)
        sizes = [parameter.numel() for parameter in self._dense]
        self._flat = torch.zeros(sum(sizes) + len(sizes) + 2, dtype=dtype, device=world.device)
        *pieces, self._present, self._weight, _flag = self._flat.split([*sizes, len(sizes), 1, 1])
        # Fused optimizers need a gradient that is laid out in memory as its parameter is.
        self._views = [
            piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for piece, parameter in zip(pieces, self._dense)
        ]

    def all_reduce(self, weight: Tensor | float, flag: bool) -> tuple[Tensor, bool]:
        """Sum the gradients over ranks. Return the summed weight, and whether any rank raised its flag."""
        for parameter in self._sparse:
            sum_gradient(parameter, None)
        self._present.fill_(1)
        targets = []
        gradients = []
        for place, (parameter, view) in enumerate(zip(self._dense, self._views)):
            gradient = parameter.grad
            if gradient is None:
                view.zero_()
                self._present[place] = 0
            else:
                targets.append(view)
                gradients.append(gradient.to_dense())
        if gradients:
            foreach_copy_(targets, gradients)
        self._weight.fill_(weight)
        flag = _sum_with_flag(self._world, self._flat, flag)
        # A parameter that no rank used keeps None. Only a rank that lacks a gradient must wait for the device to know.
        holders = None if len(gradients) == len(self._dense) else self._present.tolist()
        for place, (parameter, view) in enumerate(zip(self._dense, self._views)):
            if holders is None or holders[place]:
                parameter.grad = view.to(parameter.grad_dtype)
        return self._weight[0].clone(), flag


def sum_weight(world: World, weight: Tensor | float, counts: Sequence[int], flag: bool) -> tuple[Tensor, Tensor, bool]:
    """Sum a weight and some counts over all ranks in one message. Return both, and whether any rank raised its flag."""
    packed = torch.tensor([0, *counts, 0], dtype=torch.float64).to(world.device, non_blocking=True)
    packed[0].fill_(weight)  # Filling does not read a weight that is on the device.
    flag = _sum_with_flag(world, packed, flag)
    return packed[0], packed[1:-1], flag


def _sum_with_flag(world: World, tensor: Tensor, flag: bool) -> bool:
    """Sum a vector whose last place is spare over all ranks, in place. Return whether any rank raised its flag."""
    if not tensor.is_cpu:  # Reading the flag back from a GPU would stall the loop, so it goes between the hosts.
        world.all_reduce(tensor)
        return any(world.all_gather_object(flag))
    last_place = tensor[-1:].numpy()
    last_place[0] = flag
    world.all_reduce(tensor)
    return bool(last_place[0])


def sparse_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of the model's embeddings that have sparse gradients."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return {embedding.weight for embedding in embeddings if embedding.sparse}  # type: ignore[misc]


def sum_gradient(parameter: nn.Parameter, group: dist.ProcessGroup | None) -> None:
    """Sum one dense or sparse gradient that only some of the group's ranks may have."""
    grad = parameter.grad
    counts = torch.tensor(
        [grad is not None, grad is not None and grad.is_sparse], dtype=torch.int32, device=parameter.device
    )
    dist.all_reduce(counts, group=group)
    present_anywhere, sparse_anywhere = counts.tolist()
    if not present_anywhere:
        return
    if grad is None:
        grad = torch.zeros_like(parameter)
    if not (sparse_anywhere and grad.is_cpu):  # NCCL sums only dense tensors.
        grad = grad.to_dense()
    elif not grad.is_sparse:
        grad = grad.to_sparse(1)
    dist.all_reduce(grad, group=group)
    parameter.grad = grad.to_sparse(1) if sparse_anywhere and not grad.is_sparse else grad
