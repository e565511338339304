"""The live parts of a run. Callbacks reach them as `event.run`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from framework.core.catalog import Catalog
from framework.core.duration import Duration
from framework.core.errors import require
from framework.core.objective import Objective
from framework.core.tensors import map_tensors
from framework.core.timeline import Progress, Timeline
from framework.data import Data
from framework.data.batch_split import BatchSplit
from framework.data.loader import TrainLoader, split_batch
from framework.distributed.world import World
from framework.engine.settings import Settings, Stage
from framework.optim.gradients import Gradients
from framework.optim.learning_rates import LearningRates
from framework.optim.optimizers import Optimizers
from framework.optim.precision import LossScale, cast_floats
from framework.parallel.strategy import ParallelStrategy

if TYPE_CHECKING:
    from framework.engine.ledger import Ledger
    from framework.engine.listeners import Listeners
    from framework.engine.live import Live
    from framework.engine.logbook import Logbook


@dataclass(eq=False)
class Run:
    settings: Settings
    world: World
    directory: Path
    layout: ParallelStrategy
    catalog: Catalog
    objective: Objective
    stages: list[Stage]
    loss_scale: LossScale | None
    trainable: set[str]  # as the model was built, before any freezing
    progress: Progress = field(default_factory=Progress)
    latest: dict[str, float] = field(default_factory=dict)  # the last value of each metric
    best: dict[str, Any] | None = None
    logged_at: int = 0
    evaluated_at: int = 0
    stopped: str | None = None  # the reason
    kept: dict[str, int] = field(default_factory=dict)  # the checkpoint that each callback holds on to
    followed: list[str] = field(default_factory=list)  # the control requests that have been carried out
    loaded: str | None = None  # what `source` turned out to be
    characters: str | None = None  # what the token numbers stand for, where the data is text
    spent: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("data", "evaluating", "saving"), 0.0))
    listeners: Listeners = field(init=False)
    logbook: Logbook = field(init=False)
    ledger: Ledger = field(init=False)
    live: Live = field(init=False)
    # These belong to the current stage.
    stage: Stage = field(init=False)
    data: Data = field(init=False)
    feed: TrainLoader = field(init=False)
    timeline: Timeline = field(init=False)
    optimizers: Optimizers = field(init=False)
    gradients: Gradients = field(init=False)
    rates: LearningRates = field(init=False)

    def __post_init__(self) -> None:
        self.autocast = self.settings.precision.autocast(self.world.device)
        self._dtype = self.settings.precision.input_dtype
        self._moves = self._dtype is not None or self.world.device.type != "cpu"

    @property
    def model(self) -> nn.Module:
        return self.layout.model

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Add the seconds that this takes to `spent`."""
        began = time.perf_counter()
        yield
        self.spent[activity] += time.perf_counter() - began

    def protected(self) -> set[int]:
        """The steps of the checkpoints that outlive the retention."""
        return {*self.kept.values(), *([self.best["step"]] if self.best else [])}

    def require_repeatable_evaluation(self, user: str) -> None:
        every = self.settings.evaluate_every
        by_clock = every and Duration.parse(every).unit == "seconds"
        require(not by_clock, f"With {user}, evaluation affects the weights, so it cannot go by the clock.")

    def division(self) -> BatchSplit:
        """How a full batch is divided now."""
        layout, live = self.layout, self.live
        return split_batch(
            live.batch_size, live.accumulation, layout.data_rank, layout.data_ranks, layout.min_microbatches
        )

    def to_device(self, batch: Any) -> Any:
        return map_tensors(batch, self._move) if self._moves else batch

    def _move(self, item: Any) -> Any:
        device = self.world.device
        if not isinstance(item, torch.Tensor):
            return item.to(device)
        if device.type == "cuda" and item.is_cpu and not item.is_sparse:
            item = item.pin_memory()  # from any other memory, a copy makes the host wait
        item = item.to(device, non_blocking=True)
        return cast_floats(item, self._dtype) if self._dtype else item
