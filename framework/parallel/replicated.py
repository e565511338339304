"""Data parallel: every rank holds the whole model."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.distributed.world import World
from framework.parallel.strategy import Holder, Microbatches, ParallelStrategy


class Replicated(ParallelStrategy):
    """Gradients that fill several buckets go through torch's DDP, which sends them during backward.

    With one bucket there is nothing to overlap. Then gradients, weight and flag travel in a single
    message, where DDP would need three. That also serves sparse gradients, and ones of another dtype than
    their parameter, which DDP cannot take.
    """

    def __init__(self, model: nn.Module, world: World, bucket_mb: float):
        super().__init__(model, world)
        self.description = f"DDP on {world.size} ranks"
        self.data_rank, self.data_ranks, self.bucket_mb = world.rank, world.size, bucket_mb
        self._ddp: Any = None
        self._sent = False

    def begin_stage(self, *, overlap: bool) -> None:
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        sparse = sparse_parameters(self.model)
        large = sum(parameter.nbytes for parameter in trainable) > self.bucket_mb * 2**20
        self._ddp, self._overlap, self.reduction_divisor = None, overlap, 1
        if large and not sparse and all(parameter.grad_dtype == parameter.dtype for parameter in trainable):
            self._ddp, self.reduction_divisor = self._wrap(trainable[0]), self.world.size
        else:
            self._packet = FlatBucket([p for p in trainable if p not in sparse], self.world)
            self._sparse = [parameter for parameter in trainable if parameter in sparse]

    def _wrap(self, like: Tensor) -> nn.Module:
        holder = _Anchored(self.model, like)
        buffers = [name for name, _ in holder.named_buffers()]  # the update shares them itself
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(holder, buffers)
        # Without find_unused_parameters, DDP rebuilds its buckets after one step. That changes the order
        # of summation, so a resumed run would differ from an uninterrupted one.
        return nn.parallel.DistributedDataParallel(
            holder,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            bucket_cap_mb=self.bucket_mb,
            init_sync=False,
        )

    def backward(self, work: Microbatches) -> None:
        self._sent = False
        for index in range(work.count):
            if self._ddp and self._overlap and index == work.count - 1:
                root = self._ddp(partial(self.loss, work, index))
                self._sent = True
                root.backward()
            else:  # a pass that bypasses the wrapper only accumulates
                work.backpropagate(index, self.result(work, index))
            work.done(index)

    @property
    def recoverable(self) -> bool:
        return not self._sent

    def reduce(self, weight: Any, flag: bool) -> tuple[Any, bool]:
        if not self._ddp:
            for parameter in self._sparse:
                sum_gradient(parameter, None)
            return self._packet.exchange(weight, flag)
        if not self._sent:
            self._ddp(lambda: 0).backward()
        self._sent = False
        total, flag = sum_with_flag(self.world, on_device([weight], self.world.device), flag)
        return total[0], flag

    def broadcast(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, 0)
        return tensor

    def owns(self, name: str, tensor: Tensor) -> bool:
        return zlib.crc32(name.encode()) % self.world.size == self.world.rank


class _Anchored(Holder):
    """DDP reduces only when some parameter gets a gradient. This one always does."""

    def __init__(self, model: nn.Module, like: Tensor):
        super().__init__(model)
        self.anchor = nn.Parameter(like.new_zeros(()))

    def forward(self, compute: Callable[[], Any]) -> Tensor:
        self.anchor.grad = None
        return compute() + self.anchor


class FlatBucket:
    """One buffer for all gradients, a mark for each one present, the weight and the flag."""

    def __init__(self, parameters: list[nn.Parameter], world: World):
        self.parameters, self.world = parameters, world
        dtype = torch.float32
        for parameter in parameters:
            dtype = torch.promote_types(dtype, parameter.dtype)
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes) + len(sizes) + 2, dtype=dtype, device=world.device)
        *pieces, self.marks, self.weight, _ = self.flat.split([*sizes, len(sizes), 1, 1])
        # Fused optimizers need a gradient laid out as its parameter is.
        self.views = [
            piece.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for piece, p in zip(pieces, parameters)
        ]

    def exchange(self, weight: Any, flag: bool) -> tuple[Tensor, bool]:
        grads = [parameter.grad for parameter in self.parameters]
        absent = [place for place, grad in enumerate(grads) if grad is None]
        present = [(view, grad.to_dense()) for view, grad in zip(self.views, grads) if grad is not None]
        if present:
            torch._foreach_copy_(*zip(*present))
        self.marks.fill_(1)
        for place in absent:
            self.views[place].zero_()
            self.marks[place] = 0
        self.weight.fill_(weight)
        _, flag = sum_with_flag(self.world, self.flat, flag)
        marks = self.marks.tolist() if absent else None
        for place, (parameter, view) in enumerate(zip(self.parameters, self.views)):
            if marks is None or marks[place]:
                parameter.grad = view.to(parameter.grad_dtype)
        return self.weight[0].clone(), flag


def on_device(values: list[Any], device: torch.device) -> Tensor:
    """The values as float64, with a last place for `sum_with_flag`. The first may be a tensor."""
    packed = torch.tensor([0, *values[1:], 0], dtype=torch.float64).to(device, non_blocking=True)
    packed[0].fill_(values[0])
    return packed


def sum_with_flag(world: World, tensor: Tensor, flag: bool) -> tuple[Tensor, bool]:
    """On a CPU the flag rides in the tensor's last place. From a GPU, reading it back would stall the loop."""
    if not tensor.is_cpu:
        return world.all_reduce(tensor), any(world.all_gather_object(flag))
    place = tensor[-1:].numpy()
    place[0] = flag
    return world.all_reduce(tensor), bool(place[0])


def sparse_parameters(model: nn.Module) -> set[nn.Parameter]:
    layers = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return {layer.weight for layer in layers if layer.sparse}  # type: ignore[misc]


def sum_gradient(parameter: nn.Parameter, group: Any) -> None:
    """Sum a plain or sparse gradient that only some of the ranks may have."""
    grad = parameter.grad
    seen = torch.tensor(
        [grad is not None, grad is not None and grad.is_sparse], dtype=torch.int32, device=parameter.device
    )
    dist.all_reduce(seen, group=group)
    anywhere, sparse = seen.tolist()
    if not anywhere:
        return
    grad = torch.zeros_like(parameter) if grad is None else grad
    if not (sparse and grad.is_cpu):  # NCCL sums only dense tensors
        grad = grad.to_dense()
    elif not grad.is_sparse:
        grad = grad.to_sparse(1)
    dist.all_reduce(grad, group=group)
    parameter.grad = grad.to_sparse(1) if sparse and not grad.is_sparse else grad
