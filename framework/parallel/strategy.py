"""What the training loop needs from a way of running in parallel, and the simplest such way: one process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn

from framework.core.loss import Task
from framework.distributed.world import World


class Microbatches(Protocol):
    """This rank's microbatches for one update, as the engine hands them to a strategy.

    For each index, a strategy calls `batch`, runs the task, gives the result to `root` or `backpropagate`, and
    finally calls `done`.
    """

    count: int
    task: Any  # a `Task`, which under a pipeline is a `TwoPartTask`
    autocast: AbstractContextManager[Any]  # the context that the task runs in

    def batch(self, index: int) -> Any:
        """Return the microbatch, on the device."""

    def root(self, index: int, result: Any) -> Tensor:
        """Record what the task returned, and return the scalar that the backward pass starts from."""

    def backpropagate(self, index: int, result: Any) -> None:
        """Do what `root(index, result).backward()` does, with fewer operations."""

    def done(self, index: int) -> None:
        """Note that the microbatch's backward pass is over."""


class ParallelStrategy:
    """Runs a model's forward and backward passes, and reduces its gradients. This base class does so for one process.

    An update calls `backward` and then `reduce`. With several ranks, `begin_stage`, `reduce` and `broadcast` are
    collective. `backward` may be too, and `forward` is where `lockstep` is true.
    """

    description = "one process"  # for the plan that a run prints
    data_rank = 0  # Ranks with the same data rank get the same examples.
    data_ranks = 1
    pipeline_stage = 0  # this rank's place in its pipeline
    reports_loss = True  # Of the ranks that get the same examples, only one has its losses and metrics counted.
    reduction_divisor = 1  # what `reduce` has divided the summed gradients by
    min_microbatches = 0  # how many microbatches every step must have
    lockstep = False  # Whether a forward pass involves other ranks. If not, one that fails can be abandoned.
    # Where ranks hold different parts of the model, this says whether this rank's part of a parameter counts in norms.
    counts: Callable[[Tensor], bool] | None = None

    def __init__(self, model: nn.Module, world: World):
        self.model = model
        self.world = world

    def begin_stage(self, *, overlap: bool) -> None:
        """Prepare for a stage of training, once its parameters have been frozen or unfrozen.

        Without `overlap`, DDP sends no gradient before `reduce`, so that any backward pass can be abandoned.
        """

    def backward(self, microbatches: Microbatches) -> None:
        """Run the forward and backward pass of each microbatch, so that their gradients add up."""
        for index in range(microbatches.count):
            microbatches.backpropagate(index, self._run_task(microbatches, index))
            microbatches.done(index)

    def _run_task(self, microbatches: Microbatches, index: int) -> Any:
        batch = microbatches.batch(index)
        with microbatches.autocast:
            return microbatches.task(self.model, batch)

    def _loss(self, microbatches: Microbatches, index: int) -> Tensor:
        return microbatches.root(index, self._run_task(microbatches, index))

    @property
    def recoverable(self) -> bool:
        """Whether this rank can still take part in `reduce`, now that `backward` has raised."""
        return not self.lockstep

    def reduce(self, weight: Tensor | float, flag: bool) -> tuple[Tensor | float, bool]:
        """Finish reducing the gradients. Return the weight summed over ranks, and whether any rank raised its flag."""
        return weight, flag

    def forward(self, task: Task, batch: Any) -> Any:
        """Return the task's result on a batch, for evaluation. It is meaningful only where `reports_loss` is true."""
        return task(self.model, batch)

    def reshard(self) -> None:
        """Free the parameters that a series of `forward` calls has left gathered."""

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a tensor with the value that it has on the first data rank, and return it."""
        return tensor

    def owns(self, name: str, tensor: Tensor) -> bool:
        """Return whether this rank is the one to save its part of a tensor that belongs to the parameter `name`."""
        return True


class TaskModule(nn.Module):
    """Runs a whole task as one forward pass. DDP and FSDP wrap this, so that the task gets the model unwrapped."""

    def __init__(self, model: nn.Module):
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()
