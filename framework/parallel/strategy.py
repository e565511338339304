"""What the loop needs from a layout, and the simplest one: a single process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from framework.core.loss import Task
from framework.distributed.world import World


class Microbatches(Protocol):
    """The microbatches of one update, as a layout sees them."""

    count: int
    task: Any
    autocast: AbstractContextManager[Any]

    def batch(self, index: int) -> Any:
        """The microbatch, on the device."""

    def root(self, index: int, result: Any) -> Tensor:
        """Record what the task returned, and give the scalar to backpropagate."""

    def backpropagate(self, index: int, result: Any) -> None:
        """Like `root(index, result).backward()`, with fewer operations."""

    def done(self, index: int) -> None:
        """The microbatch's backward pass is over."""


class Holder(nn.Module):
    """Runs a whole task as one forward pass. DDP and FSDP wrap this, so the task gets the model itself."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class ParallelStrategy:
    description = "one process"
    data_rank, data_ranks = 0, 1  # ranks with the same data rank get the same examples
    pipeline_stage = 0
    reports_loss = True  # whether this rank's losses count; of ranks that share examples, one does
    reduction_divisor = 1  # what the reduction divides the summed gradients by
    min_microbatches = 0
    lockstep = False  # whether a forward pass involves other ranks. If not, a failed one can be abandoned.
    counts: Callable[[Tensor], bool] | None = None  # see Gradients

    def __init__(self, model: nn.Module, world: World):
        self.model, self.world = model, world

    def begin_stage(self, *, overlap: bool) -> None:
        """The trainable parameters are settled. Without `overlap`, nothing is sent before `reduce`."""

    def backward(self, work: Microbatches) -> None:
        for index in range(work.count):
            work.backpropagate(index, self.result(work, index))
            work.done(index)

    def result(self, work: Microbatches, index: int) -> Any:
        batch = work.batch(index)
        with work.autocast:
            return work.task(self.model, batch)

    def loss(self, work: Microbatches, index: int) -> Tensor:
        return work.root(index, self.result(work, index))

    @property
    def recoverable(self) -> bool:
        """After `backward` raised: whether this rank can still take part in `reduce`."""
        return not self.lockstep

    def reduce(self, weight: Any, flag: bool) -> tuple[Any, bool]:
        """Finish reducing the gradients. Gives the summed weight, and whether any rank raised its flag."""
        return weight, flag

    def forward(self, task: Task, batch: Any) -> Any:
        """The task's result without gradients. It is meaningful where `reports` is true."""
        return task(self.model, batch)

    def reshard(self) -> None:
        """A series of `forward`s is over."""

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The value that the first data rank has."""
        return tensor

    def owns(self, name: str, tensor: Tensor) -> bool:
        """Whether this rank is the one to save its part of a tensor that belongs to `name`."""
        return True
