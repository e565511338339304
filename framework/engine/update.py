"""One step: backward, reduce, normalise, measure, directives, clip, update or skip, advance, clear."""

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from framework.core import events
from framework.core.catalog import Patterns
from framework.core.errors import PeerError, RunError
from framework.core.loss import Task
from framework.core.seeds import derive, reseed_with_device
from framework.data import AutoAccumulation
from framework.data.batch_split import StepBatch
from framework.engine.ledger import Pending
from framework.engine.run import Run
from framework.engine.steering import Orders, Steering
from framework.engine.work import Microbatches
from framework.optim.buffers import BufferBackup

log = logging.getLogger(__name__)
_NO_ORDERS = Orders()


class Update:
    """`wants_attention` is this rank's wish to confer after the step. It travels with the gradients."""

    def __init__(self, run: Run, steering: Steering, wants_attention: Callable[[], bool]):
        self.run, self.steering, self.wants_attention = run, steering, wants_attention
        self.buffers = BufferBackup(run.model)
        self.order = float(getattr(run.settings.clipping, "norm_type", 2))
        self.attention = False  # some rank wished for it
        self.intact = False  # a step failed, but left no trace on any rank
        self._listening: Collection[type] = ()

    def step(self) -> StepBatch:
        run = self.run
        self._listening = run.listeners.begin_step()
        if self._listening or run.rates.exhausted or run.ledger.full:
            run.ledger.settle()
        if run.rates.driven:
            run.live.reassert()
        self._rates, self._first, self.attention = run.rates.next(), True, False
        self._fetch()
        if run.settings.step:
            run.settings.step(self)
            if self._first:
                raise RunError("The step function must call update() at least once.")
        else:
            self()
        return self._batch

    def _fetch(self) -> None:
        run, self._failure = self.run, None
        began = time.perf_counter()
        try:
            self._batch = run.feed.next()
        except Exception as error:  # the other ranks learn of it in the reduction
            if run.layout.lockstep:
                raise
            self._batch, self._failure = StepBatch([], 0, False), error
        run.spent["data"] += time.perf_counter() - began
        run.listeners.microbatches = len(self._batch.microbatches)
        place = (run.progress.step, run.layout.data_rank, run.layout.pipeline_stage)
        reseed_with_device(derive(run.settings.seed, place), run.world.device)

    def __call__(self, task: Task | None = None, only: Patterns | None = None, name: str | None = None) -> None:
        """One update on this step's batch: of `only` some parameters, with metrics under `train/NAME/`."""
        run, gradients = self.run, self.run.gradients
        # Under fp16 a sum would overflow, so it is first divided by something that all ranks know.
        factor = run.loss_scale.value / self._batch.size if run.loss_scale and self._batch.size else None
        work, weight = self._backward(task or run.stage.task, factor)
        divisor = weight / run.layout.reduction_divisor if run.layout.reduction_divisor > 1 else weight
        if only is not None:
            gradients.drop(set(run.catalog) - set(run.catalog.select(only, "only")))
        gradients.measure(divisor if factor is None else divisor * factor, self.order)

        orders = self._consult(events.BEFORE_CLIPPING, _NO_ORDERS)
        self._clip(orders)
        orders = self._consult(events.BEFORE_UPDATE, orders)

        ok = gradients.below(-math.inf if orders.skip else math.inf)  # false for NaN, and so for zero weight
        run.optimizers.step(gradients, self._rates, ok)
        if self.buffers:
            self.buffers.keep_if(ok, run.layout.broadcast)
        if run.loss_scale:
            run.loss_scale.update(gradients.raw_norm)
        advances = self._first and not orders.hold
        if advances:
            run.rates.count(ok)
        readings = [replace(each, name=f"{name}/{each.name}") for each in work.readings] if name else work.readings
        run.ledger.add(
            Pending(run.progress.step + 1, gradients.norm, weight, readings, orders.skip, self._first, advances)
        )
        gradients.clear()
        self._first = False

    def _backward(self, task: Any, factor: Any) -> tuple[Microbatches, Any]:
        run, layout = self.run, self.run.layout
        while True:
            if self.buffers:
                self.buffers.remember()
            work, failure = (Microbatches(run, self._batch.microbatches, task, factor, self._listening), self._failure)
            try:
                if not failure:
                    layout.backward(work)
            except Exception as error:
                if not layout.recoverable:
                    raise
                failure = error
            weight, flagged = layout.reduce(work.weight, failure is not None or self.wants_attention())
            self.attention |= flagged
            troubles = (
                set(run.world.all_gather_object(failure and _is_out_of_memory(failure))) - {None} if flagged else ()
            )
            if not troubles:
                return work, weight
            self._abandon()
            if troubles != {True} or not self._halve():
                self.intact = self._first
                raise failure or PeerError("Another rank failed.")
            del work, failure  # the traceback holds the activations
            torch.cuda.empty_cache()
            self._fetch()

    def _abandon(self) -> None:
        self.run.gradients.clear()
        self.run.listeners.abandon_step()
        if self.buffers:
            self.buffers.keep_if(torch.tensor(False, device=self.run.world.device), lambda tensor: tensor)

    def _halve(self) -> bool:
        run, size = self.run, self.run.feed.division.micro_size
        if not isinstance(run.settings.accumulation, AutoAccumulation) or size == 1:
            return False
        log.warning("Out of memory at step %d. Microbatches now hold %d examples.", run.progress.step + 1, size // 2)
        run.live.fitting = size // 2
        run.feed.redivide(run.division())
        run.feed.close()
        return True

    def _consult(self, kinds: tuple[type, ...], orders: Orders) -> Orders:
        """Send the gradient events among `kinds`, and carry out what any rank's callbacks then ask."""
        if not self._listening or not any(kind in self._listening for kind in kinds):
            return orders
        for kind in kinds:
            if kind in self._listening and issubclass(kind, events.GradientEvent):
                self.run.listeners.emit(kind, gradients=self.run.gradients)
        orders = self.steering.during_update(orders, clipped=kinds is events.BEFORE_UPDATE)
        if orders.changed and self._first:
            self._rates = self.run.rates.next()
        return orders

    def _clip(self, orders: Orders) -> None:
        gradients, live = self.run.gradients, self.run.live
        if orders.clipping:
            if orders.clipping.max_norm is not None:
                gradients.clip(orders.clipping.max_norm)
            return
        if live.clip_norm is not None:
            gradients.clip(live.clip_norm)
        elif self.run.settings.clipping:
            self.run.settings.clipping(gradients)
        if live.group_clip_norms:
            gradients.clip_groups(live.group_clip_norms)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
