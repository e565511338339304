"""The stages of a run, each with its own trainable parameters, optimizers, data and schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from framework.core.catalog import Catalog, Patterns
from framework.core.errors import require
from framework.core.loss import Task
from framework.core.objective import Objective
from framework.core.seeds import derive_seed
from framework.core.timeline import Length, Timeline, require_repeatable_evaluation
from framework.data import AutoAccumulation, Data
from framework.data.batch_split import Accumulation, BatchSplit, split_batch
from framework.data.loader import TrainLoader
from framework.engine.counters import Counters
from framework.optim.groups import Factory, Rules, build_groups
from framework.optim.learning_rates import LearningRates, Scheduler
from framework.optim.optimizers import Optimizers
from framework.parallel.strategy import ParallelStrategy


@dataclass(frozen=True)
class StageConfig:
    """A `framework.Stage` with every setting filled in, and its data made."""

    duration: Length
    data: Data
    task: Task
    freeze: Patterns | None
    optimizer: Factory | Optimizer
    groups: Rules
    scheduler: Scheduler


@dataclass(frozen=True)
class ActiveStage:
    """The parts of a run that are built anew for each stage. A run without `stages` is one stage."""

    number: int  # from 0
    duration: Length  # as configured; the timeline has any live change
    task: Task
    data: Data
    loader: TrainLoader
    timeline: Timeline
    optimizers: Optimizers
    learning_rates: LearningRates


def split_among(strategy: ParallelStrategy, batch_size: int, accumulation: Accumulation) -> BatchSplit:
    """Divide a global batch among this strategy's ranks and their microbatches."""
    return split_batch(batch_size, accumulation, strategy.data_rank, strategy.data_ranks, strategy.min_microbatches)


@dataclass(kw_only=True)
class Stages:
    """Builds each stage's parts as the run enters it."""

    configs: Sequence[StageConfig]
    strategy: ParallelStrategy
    catalog: Catalog
    counters: Counters
    accumulation: Accumulation
    objective: Objective
    evaluate_every: Length | None
    seed: int
    current: ActiveStage = field(init=False)  # the stage that the run is in, from `start` on

    def __post_init__(self) -> None:
        self._trainable = {entry for entry in self.catalog if entry.parameter.requires_grad}  # as the model was built

    @property
    def in_last(self) -> bool:
        """Whether no stage follows the current one."""
        return self.current.number == len(self.configs) - 1

    def always_frozen(self) -> list[str]:
        """The names of the parameters that no stage trains."""
        frozen = set.intersection(*(set(self.catalog.select(config.freeze)) for config in self.configs))
        return [entry.name for entry in self.catalog if entry in frozen or entry not in self._trainable]

    def start(self, number: int) -> None:
        """Enter a stage. The later ones are built once first, so that none turns out to be wrong hours from now."""
        count = len(self.configs)
        require(number < count, f"The run was saved in stage {number + 1}, but now has {count}.")
        loader = None
        for later in range(number + 1, count):
            loader = self._build(later, loader).loader
        self.current = self._build(number, None)

    def advance(self) -> None:
        """Enter the next stage. A parameter keeps its optimizer state as long as it keeps that class of optimizer."""
        previous = self.current
        optimizer_state = previous.optimizers.by_parameter()
        self.counters.set_schedule_clock(0.0)
        self.current = self._build(previous.number + 1, previous.loader)
        self.current.optimizers.load_by_parameter(optimizer_state)
        if self.current.loader is not previous.loader:
            previous.loader.close()

    def _build(self, number: int, loader: TrainLoader | None) -> ActiveStage:
        """Build a stage. If it has the data of `loader`, which served the stage before, it reads on from there."""
        config = self.configs[number]
        world = self.strategy.world

        frozen = set(self.catalog.select(config.freeze, "freeze"))
        for entry in self.catalog:
            entry.parameter.requires_grad_(entry in self._trainable and entry not in frozen)
        groups = build_groups(self.catalog, config.optimizer, config.groups or {})
        # A step that runs out of memory can be tried again only if it has sent nothing yet.
        self.strategy.begin_stage(overlap=not isinstance(self.accumulation, AutoAccumulation))
        optimizers = Optimizers(groups, world.device)

        data = config.data
        if loader is None or loader.data is not data:
            split = split_among(self.strategy, data.batch_size, self.accumulation)
            loader = TrainLoader(data, split, self._data_seed(number), world)
        timeline = Timeline(config.duration, loader.source.epoch_steps, data.batch_size, self.counters, loader)
        rates = LearningRates(config.scheduler, optimizers, timeline, self.counters, self.objective, world.device)
        if rates.driver and rates.driver.on_plateau:
            metric = self.objective.metric
            require_repeatable_evaluation(self.evaluate_every, "scheduler=plateau")
            require(
                data.named("val") or not metric.startswith("val/"),
                f"scheduler=plateau watches {metric}, but data.val is not set.",
            )
        return ActiveStage(number, config.duration, config.task, data, loader, timeline, optimizers, rates)

    def _data_seed(self, number: int) -> int:
        """The seed of a stage's data order, which depends on the stage in which the run turned to that data."""
        first = self._first_with_same_data(number)
        if first == 0 and self.configs[-1].data is self.configs[0].data:
            # Checkpoints of format 1 count their cursor in this order: that of the run's return to its first data.
            first = self._first_with_same_data(len(self.configs) - 1)
        return derive_seed(self.seed, "stage", first) if first else self.seed

    def _first_with_same_data(self, number: int) -> int:
        while number and self.configs[number - 1].data is self.configs[number].data:
            number -= 1
        return number

    def state_dict(self) -> dict[str, Any]:
        return {"number": self.current.number, **self.current.timeline.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The saved stage must have been entered already."""
        self.current.timeline.load_state_dict(state)
