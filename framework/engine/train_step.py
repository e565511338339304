"""One training step: backward, reduce, normalise, measure the norm, directives, clip, update or skip, clear."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from framework.compat.pytorch import run_backward
from framework.core.catalog import Catalog, Patterns
from framework.core.errors import PeerError, RunError
from framework.core.loss import Loss, Microbatch, Task
from framework.core.seeds import derive_seed, reseed_with_device
from framework.core.tensors import constant
from framework.data.batch_split import StepBatch
from framework.data.loader import move_batch
from framework.engine.callback_list import CallbackList
from framework.engine.counters import Counters, UnreadUpdate
from framework.engine.directives import UpdateDirectives
from framework.engine.events import BackwardDone, BatchReady, LossComputed
from framework.engine.hyperparameters import LiveHyperparameters
from framework.engine.stages import ActiveStage
from framework.engine.view import RunView
from framework.metrics.totals import Reading, read_task_result
from framework.optim import Precision
from framework.optim.buffers import BufferBackup
from framework.optim.gradients import Clipping, Gradients
from framework.optim.precision import LossScale
from framework.parallel.strategy import ParallelStrategy

log = logging.getLogger(__name__)
_INSPECTED_STEPS = 3
_NO_DIRECTIVES = UpdateDirectives()
_NO_BATCH = StepBatch([], 0, False)  # what a rank that could not fetch one takes into the reduction


class Update:
    """What a step function is given. Each call makes one update on the step's batch.

    Example:
        def alternate(update):
            update(critic_loss, only="critic", name="critic")
            update(generator_loss, only="generator", name="generator")

    Attributes:
        run: A read-only view of the run.
    """

    def __init__(self, update: Callable[[Task | None, Patterns | None, str | None], None], run: RunView):
        self._update = update
        self.run = run

    def __call__(self, task: Task | None = None, only: Patterns | None = None, name: str | None = None) -> None:
        """Run a task on the batch, with accumulation, reduction and clipping, and update the parameters.

        Args:
            task: The task. By default it is the stage's own.
            only: Patterns of the parameters to update. By default all trainable ones are.
            name: If given, the metrics are logged under `train/NAME/`.
        """
        self._update(task, only, name)


StepFunction = Callable[[Update], None]


@dataclass(slots=True)
class StepOutcome:
    """What the host knows after a step. The loss, and whether the update was applied, are in `Counters`."""

    batch: StepBatch  # the batch that was trained on
    updates: int = 0  # those that were applied or skipped; a step function may make several
    requests_pending: bool = False  # Some rank has a signal or a control request.
    # What the task or the data raised, if every rank is still as the step before left it and can be saved.
    error: Exception | None = None


@dataclass(kw_only=True)
class TrainStep:
    """Makes the updates of one stage. It alone writes the gradients and the loss scale."""

    stage: ActiveStage
    strategy: ParallelStrategy  # It runs the microbatches, and reduces their gradients.
    catalog: Catalog
    counters: Counters
    callbacks: CallbackList
    hyperparameters: LiveHyperparameters
    precision: Precision
    loss_scale: LossScale | None
    clipping: Clipping | None  # as configured
    step_function: StepFunction | None
    seed: int
    # Says whether this rank has a signal or a control request. The answer travels to the others with the gradients.
    check_requests: Callable[[], bool]

    def __post_init__(self) -> None:
        self._world = self.strategy.world
        self._autocast = self.precision.autocast(self._world.device)
        self._input_dtype = self.precision.input_dtype
        self._norm_type = float(getattr(self.clipping, "norm_type", 2))
        self._buffers = BufferBackup(self.strategy.model) or None
        has_float64 = any(entry.parameter.dtype == torch.float64 for entry in self.catalog)
        norm_dtype = torch.float64 if has_float64 else torch.float32
        self._gradients = Gradients(self.stage.optimizers.groups, self._world, norm_dtype, self.strategy.counts)

    def run(self, batch: StepBatch | Exception) -> StepOutcome:
        """Train on one batch, or fail on all ranks if this one could not fetch it. This is collective."""
        if self.stage.learning_rates.driver:
            self.hyperparameters.write_to_optimizers()  # A torch scheduler may have overwritten a live change.
        self.stage.learning_rates.begin_step()
        step = StepOutcome(_NO_BATCH)
        self._take_batch(step, batch)
        try:
            if self.step_function:
                self.step_function(Update(partial(self._update, step), self.callbacks.run))
            else:
                self._update(step)
        except Exception as error:
            if error is step.error and not step.updates:
                return step
            raise
        if not step.updates:
            raise RunError("The step function must call update() at least once.")
        step.error = None  # The step function may have caught one, and made another update.
        return step

    def _take_batch(self, step: StepOutcome, batch: StepBatch | Exception) -> None:
        """Take a batch, and seed the generators by the step's position, so that no random state needs saving."""
        if isinstance(batch, StepBatch):
            step.batch = batch
        elif self.strategy.lockstep:  # The other ranks are already waiting for this one's forward pass.
            raise batch
        else:
            step.error = batch
        if self.callbacks.by_name:
            self.callbacks.begin_step(len(step.batch.microbatches))
        position = (self.counters.step, self.strategy.data_rank, self.strategy.pipeline_stage)
        reseed_with_device(derive_seed(self.seed, position), self._world.device)

    def _update(
        self, step: StepOutcome, task: Task | None = None, only: Patterns | None = None, name: str | None = None
    ) -> None:
        """Make one update. `Update.__call__` explains the last three arguments."""
        gradients = self._gradients
        learning_rates = self.stage.learning_rates
        first = step.updates == 0

        # Under fp16 a summed loss would overflow, so the scale is divided by something that all ranks know.
        scale = self.loss_scale.value / step.batch.size if self.loss_scale and step.batch.size else None
        readings, weight = self._backward_and_reduce(step, task or self.stage.task, scale)

        # The gradients stay raw sums. Normalising and clipping only set a divisor, which the optimizer applies.
        divisor = weight / self.strategy.reduction_divisor if self.strategy.reduction_divisor > 1 else weight
        if only is not None:
            gradients.drop(set(self.catalog) - set(self.catalog.select(only, "only")))
        gradients.measure(divisor if scale is None else divisor * scale, self._norm_type)

        asked = _NO_DIRECTIVES
        if self.callbacks.listening:
            asked = self._drop(self.callbacks.before_clipping(gradients))
        self._clip(asked)
        if self.callbacks.listening:
            asked |= self._drop(self.callbacks.before_update(gradients))
            if first and asked.changed_hyperparameters:
                learning_rates.begin_step()

        # The device decides, so that the host need not wait. A NaN norm, as at zero weight, is below nothing.
        applied = gradients.below(-math.inf if asked.skip_reason else math.inf)
        self.stage.optimizers.step(gradients, learning_rates.current, applied)
        if self._buffers:
            self._buffers.keep_if(applied, self.strategy.broadcast)
        if self.loss_scale:
            self.loss_scale.update(gradients.raw_norm)
        clock_gain: float | None = 0
        if first and not asked.hold_schedule:
            clock_gain = learning_rates.advance_if(applied)

        if name:
            readings = [Reading(f"{name}/{each.name}", each.kind, each.value, each.weight) for each in readings]
        number = self.counters.step + 1
        self.counters.count_update(
            UnreadUpdate(number, first, gradients.norm, weight, readings, asked.skip_reason, clock_gain)
        )
        gradients.clear()
        step.updates += 1

    def _backward_and_reduce(
        self, step: StepOutcome, task: Task, scale: Tensor | None
    ) -> tuple[list[Reading], Tensor | float]:
        """Sum the gradients over microbatches and ranks. Returns this rank's readings, and the weight of all ranks.

        A rank that fails still joins the reduction, where the others would otherwise wait for it. They learn of the
        failure there, and all either raise or try again with smaller microbatches.
        """
        strategy = self.strategy
        while True:
            if self._buffers:
                self._buffers.remember()
            microbatches = _Microbatches(
                parts=step.batch.microbatches,
                count=len(step.batch.microbatches),
                task=task,
                autocast=self._autocast,
                device=self._world.device,
                input_dtype=self._input_dtype,
                loss_scale=scale,
                callbacks=self.callbacks,
                inspect=self.counters.step < _INSPECTED_STEPS,
            )
            error = step.error if step.batch is _NO_BATCH else self._backward(microbatches)
            flag = error is not None or (self._world.size > 1 and self.check_requests())
            weight, any_flag = strategy.reduce(microbatches.weight, flag)
            if not any_flag:
                return microbatches.readings, weight
            step.requests_pending = True
            failures = set(self._world.all_gather_object(_kind_of_failure(error))) - {None}
            if not failures:
                return microbatches.readings, weight

            self._undo_backward()
            if failures != {"out of memory"} or not self.hyperparameters.halve_microbatches():
                step.error = error or PeerError("Another rank failed.")
                raise step.error
            size = self.hyperparameters.fitted_microbatch
            log.warning("Out of memory at step %d. Microbatches now hold %d examples.", self.counters.step + 1, size)
            step.error = None
            del microbatches, error  # The traceback holds on to the activations.
            torch.cuda.empty_cache()
            self.stage.loader.close()
            self._take_batch(step, self.stage.loader.fetch())

    def _backward(self, microbatches: "_Microbatches") -> Exception | None:
        """Run the forward and backward passes. An error is returned if this rank can still join the reduction."""
        try:
            self.strategy.backward(microbatches)
        except Exception as error:
            if not self.strategy.recoverable:
                raise
            return error
        return None

    def _undo_backward(self) -> None:
        self._gradients.clear()
        self.callbacks.abandon_step()
        if self._buffers:
            self._buffers.keep_if(torch.tensor(False, device=self._world.device), lambda tensor: tensor)

    def _drop(self, asked: UpdateDirectives) -> UpdateDirectives:
        """Leave out the parameters that `DropGradients` names, and pass the directives on."""
        if asked.dropped:
            self._gradients.drop(asked.dropped)
        return asked

    def _clip(self, asked: UpdateDirectives) -> None:
        """A directive for this update comes first, then a live change, then the configured clipping."""
        gradients = self._gradients
        live = self.hyperparameters
        if asked.clipping:
            if asked.clipping.max_norm is not None:
                gradients.clip(asked.clipping.max_norm)
            return
        if live.clip_norm is not None:
            gradients.clip(live.clip_norm)
        elif self.clipping:
            self.clipping(gradients)
        if live.group_clip_norms:
            gradients.clip_groups(live.group_clip_norms)


@dataclass(slots=True)
class _Microbatches:
    """This rank's microbatches in one update. It implements `framework.parallel.strategy.Microbatches`.

    The strategy decides the order of the passes, and calls back here for each batch and with each result.
    """

    parts: list[Microbatch]
    count: int
    task: Task
    autocast: AbstractContextManager[Any]
    device: torch.device
    input_dtype: torch.dtype | None
    loss_scale: Tensor | None
    callbacks: CallbackList
    inspect: bool  # whether to check the loss's graph for a mean that should be a sum
    weight: Tensor | float = 0
    readings: list[Reading] = field(default_factory=list)
    shown: dict[int, Any] = field(default_factory=dict)  # the batches that callbacks will see again with the loss

    def batch(self, index: int) -> Any:
        batch = move_batch(self.parts[index].batch, self.device, self.input_dtype)
        if self.callbacks.listening and not self.parts[index].filler:
            self.shown[index] = batch
            self.callbacks.emit_on_this_rank(BatchReady, microbatch=index, batch=batch)
        return batch

    def root(self, index: int, result: Loss | Tensor) -> Tensor:
        scalar, factor = self._record(index, result)
        return scalar * factor

    def backpropagate(self, index: int, result: Loss | Tensor) -> None:
        scalar, factor = self._record(index, result)
        if not scalar.requires_grad:
            return
        if type(scalar) is not Tensor or scalar.dtype.itemsize < 4:  # The factor may not fit in 16 bits.
            (scalar * factor).backward()
            return
        # The factor goes in as the gradient of the scalar, which saves a multiplication and its node.
        gradient = factor if isinstance(factor, Tensor) else constant(factor, scalar.dtype, scalar.device)
        run_backward((scalar,), (gradient,), False, False, ())

    def done(self, index: int) -> None:
        if self.callbacks.listening and not self.parts[index].filler:
            self.callbacks.emit_on_this_rank(BackwardDone, microbatch=index)

    def _record(self, index: int, result: Loss | Tensor) -> tuple[Tensor, Tensor | int]:
        """Add up a result's weight and metrics. Returns the scalar to backpropagate, and its factor."""
        part = self.parts[index]
        scalar, factor, readings = read_task_result(result, part.size, self.inspect)
        if part.filler:
            return scalar, 0
        loss_reading, *_ = readings
        weight = loss_reading.weight
        if not scalar.requires_grad and weight != 0:
            raise RunError("The loss does not depend on any trainable parameter. Was it detached, or all frozen?")
        if isinstance(weight, Tensor) and (self.count > 1 or weight.device != self.device):
            weight = weight.to(self.device, torch.float64, non_blocking=True)
        self.weight = weight + self.weight if self.readings else weight
        self.readings += readings
        if self.callbacks.listening:
            loss = result if isinstance(result, Loss) else Loss(scalar * factor, factor)
            self.callbacks.emit_on_this_rank(LossComputed, microbatch=index, batch=self.shown.pop(index), loss=loss)
        return scalar, factor if self.loss_scale is None else self.loss_scale * factor


def _kind_of_failure(error: Exception | None) -> str | None:
    if error is None:
        return None
    out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return "out of memory" if out_of_memory else "other"
