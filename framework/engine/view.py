"""What callbacks and step functions can see of a run: `event.run` and `update.run`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from framework.core.catalog import Catalog, ParameterInfo
from framework.core.directives import Set
from framework.core.objective import Objective
from framework.core.timeline import Length
from framework.data.batch_split import Accumulation
from framework.distributed.world import World
from framework.engine.counters import Counters
from framework.engine.hyperparameters import LiveHyperparameters
from framework.engine.metric_logger import MetricLogger
from framework.engine.stages import Stages
from framework.parallel.strategy import ParallelStrategy
from framework.rundir.directory import RunDir


@dataclass(frozen=True, repr=False)
class Progress:
    """How far a run has come. The values are live, and those that only the device knows make the host wait for it."""

    _counters: Counters
    _stages: Stages

    @property
    def step(self) -> int:
        """The steps completed, skipped ones included."""
        return self._counters.step

    @property
    def updates(self) -> int:
        """The updates that were applied."""
        return self._counters.updates

    @property
    def skipped(self) -> int:
        """The updates that were skipped."""
        return self._counters.skipped

    @property
    def non_finite(self) -> int:
        """The non-finite gradients since the last applied update."""
        return self._counters.non_finite

    @property
    def examples(self) -> int:
        """The examples in the completed steps, over all ranks."""
        return self._counters.examples

    @property
    def tokens(self) -> float:
        """The sum of the steps' loss weights."""
        return self._counters.tokens

    @property
    def epoch(self) -> int:
        """The passes completed over the current data."""
        return self._stages.current.loader.epoch

    @property
    def stage(self) -> int:
        """The current stage, counted from 0."""
        return self._stages.current.number

    @property
    def in_last_stage(self) -> bool:
        """Whether no stage follows the current one."""
        return self._stages.in_last

    @property
    def stage_length(self) -> int:
        """The current stage's length in steps, or else in tokens or a stream's epochs if it was given in those."""
        return self._stages.current.timeline.end

    @property
    def fraction(self) -> float:
        """The share of the current stage that is done, from 0 to 1."""
        return self._stages.current.timeline.fraction

    @property
    def seconds(self) -> Mapping[str, float]:
        """The time that this rank has spent on `data`, `evaluating` and `saving` since this start."""
        return MappingProxyType(self._counters.seconds)


@dataclass(frozen=True, kw_only=True, repr=False)
class RunView:
    """A read-only, live view of a run. To change the run, return a directive.

    Attributes:
        progress: The counts of steps, updates, examples and tokens.
        catalog: The model's parameters by name, each with its kind, layer and group.
        objective: The metric and the direction behind "best".
        validates: Whether the last stage has a validation set.
        evaluate_every: The setting `evaluate.every`.
        max_non_finite: The non-finite gradients in a row at which the run fails.
        loss_scaled: Whether the loss is scaled, as it is under fp16.
        compiled: Whether the model, or a part of it, is compiled.
        has_step_function: Whether a step function replaces the single update.
    """

    progress: Progress
    catalog: Catalog
    objective: Objective
    validates: bool
    evaluate_every: Length | None
    max_non_finite: int
    loss_scaled: bool
    compiled: bool
    has_step_function: bool
    _run_dir: RunDir
    _strategy: ParallelStrategy
    _stages: Stages
    _hyperparameters: LiveHyperparameters
    _logger: MetricLogger

    @property
    def directory(self) -> Path:
        """The run's directory."""
        return self._run_dir.path

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps whose checkpoints are on the disk."""
        return self._run_dir.checkpoint_steps()

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of each training and validation metric."""
        return MappingProxyType(self._logger.latest)

    @property
    def model(self) -> nn.Module:
        """The model itself, with no wrapper around it."""
        return self._strategy.model

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """The current stage's optimizers. There are several if a parameter group brings its own."""
        return tuple(self._stages.current.optimizers.members)

    @property
    def groups(self) -> list[str]:
        """The names of the current stage's parameter groups."""
        return [group.name for group in self._stages.current.optimizers.groups]

    @property
    def learning_rates(self) -> dict[str, float]:
        """Each group's learning rate in the most recent step."""
        return dict(zip(self.groups, self._stages.current.learning_rates.last))

    @property
    def dataset_length(self) -> int | None:
        """The number of training examples, or None for a stream that does not say."""
        return self._stages.current.loader.source.length

    @property
    def batch_size(self) -> int:
        """The global batch size in use."""
        return self._hyperparameters.batch_size

    @property
    def accumulation(self) -> Accumulation:
        """The accumulation in use."""
        return self._hyperparameters.accumulation

    @property
    def microbatches(self) -> int:
        """How many microbatches each rank makes of a full batch."""
        return self._stages.current.loader.split.microbatches

    @property
    def changes(self) -> Mapping[str, Any]:
        """The live hyperparameters that have been changed, by the key that was set."""
        return MappingProxyType(self._hyperparameters.changes)

    @property
    def bounds(self) -> Mapping[str, Sequence[float]]:
        """The lowest and highest value of each live hyperparameter."""
        return MappingProxyType(self._hyperparameters.bounds)

    def hyperparameter(self, group: str, name: str) -> float:
        """A live hyperparameter's value in one parameter group, or NaN if there is none."""
        return self._hyperparameters.value_in(group, name)

    def check(self, change: Set) -> None:
        """Raise `ConfigError` if the run would refuse this change. Nothing is changed."""
        self._hyperparameters.checked(change.key, change.value)

    @property
    def world(self) -> World:
        """This rank's device, and collectives such as `all_gather_object`, which all ranks must call together."""
        return self._strategy.world

    @property
    def data_parallel(self) -> bool:
        """Whether each rank runs whole layers on examples of its own, unlike under tensor or pipeline parallelism."""
        return self._strategy.data_ranks == self.world.size

    @property
    def reports_loss(self) -> bool:
        """Whether this rank's losses count in a sum over ranks. Of ranks that share examples, only one's do."""
        return self._strategy.reports_loss

    @property
    def reduction_divisor(self) -> int:
        """What the reduction has divided the sum of the ranks' `.grad`s by. torch's DDP and FSDP average them."""
        return self._strategy.reduction_divisor

    def owned_parameters(self) -> Iterator[ParameterInfo]:
        """The trainable parameters whose local part this rank should count, so that all ranks count each part once."""
        for entry in self.catalog:
            if entry.group and entry.held and self._strategy.owns(entry.name, entry.parameter):
                yield entry
