"""Passes over held-out data, which count every example once and leave training as it was."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from framework.core.catalog import Catalog
from framework.core.errors import RunError, require, suggest
from framework.core.loss import Loss
from framework.core.objective import Objective
from framework.core.seeds import derive_seed, reseed_with_device
from framework.core.tensors import local_tensor
from framework.data import Data
from framework.data.batch_split import BatchSplit
from framework.data.loader import eval_batches, move_batch
from framework.data.spec import is_stream
from framework.distributed.memory import collector
from framework.metrics.totals import Reading, Totals, read_task_result, take_readings, to_host
from framework.optim import Precision
from framework.parallel.strategy import ParallelStrategy
from framework.rundir.directory import RunDir

_READINGS_PER_SYNC = 64


@dataclass(frozen=True)
class EvalSetup:
    """What to run the model on. Evaluation takes its ranks and its default batch size from training's `split`."""

    task: Callable[[Any, Any], Any]  # a task, or the `predict` function
    data: Data
    split: BatchSplit


@dataclass(slots=True)
class BatchResult:
    """What a task made of one of this rank's microbatches."""

    output: Any
    examples: int


@dataclass(kw_only=True)
class Evaluator:
    """Scores the model, and keeps the best score."""

    strategy: ParallelStrategy
    catalog: Catalog
    precision: Precision
    objective: Objective
    seed: int
    max_batches: int | None = None  # If given, only so many global batches of each dataset are scored.
    averaged_weights: Callable[[], Mapping[str, Tensor]] | None = None  # the parameters to validate with, by name

    def __post_init__(self) -> None:
        self.best: dict[str, Any] | None = None  # the best evaluation so far, as result.json describes it
        self.evaluated_at: int | None = None  # the step of the latest validation
        self._world = self.strategy.world
        self._autocast = self.precision.autocast(self._world.device)

    def validate(self, setup: EvalSetup, step: int) -> dict[str, float]:
        """The `val/` metrics of the weights that count at this step. This is collective."""
        with self.scored_weights():
            metrics = self.score(setup, "val")
        self.evaluated_at = step
        return metrics

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """Put the averaged weights into the model, if a callback keeps any, and the trained ones back afterwards."""
        averages = self.averaged_weights() if self.averaged_weights else {}
        weights = [local_tensor(self.catalog[name].parameter).data for name in averages]
        trained = [weight.to("cpu", copy=True) for weight in weights]
        for weight, average in zip(weights, averages.values()):
            weight.copy_(local_tensor(average))
        try:
            yield
        finally:
            for weight, original in zip(weights, trained):
                weight.copy_(original)

    def score(self, setup: EvalSetup, split: str, max_batches: int | None = None) -> dict[str, float]:
        """The metrics of the model as it is, on each dataset of `val` or `test`. This is collective.

        For several datasets, `SPLIT/loss` pools them.
        """
        metrics: dict[str, float] = {}
        pooled = Totals()
        for key, dataset in setup.data.named(split).items():
            totals = self._totals(setup, key, dataset, max_batches or self.max_batches)
            metrics |= totals.values(key)
            pooled.absorb({"loss": totals.state_dict()["loss"]})
        return pooled.values(split) | metrics

    def _totals(self, setup: EvalSetup, key: str, dataset: Any, max_batches: int | None) -> Totals:
        if max_batches and not is_stream(dataset, f"data.{key}"):
            # The limit becomes one of examples, so that they are the same on any layout.
            count = max_batches * (setup.data.eval_batch_size or setup.data.batch_size)
            dataset = Subset(dataset, range(min(len(dataset), count)))
            max_batches = None
        totals = Totals()
        unread: list[Reading] = []
        with self.forward_passes(setup, key, dataset) as results:
            for result in filter(None, islice(results, max_batches)):
                if result.output is None and not self.strategy.reports_loss:  # as on a pipeline's earlier stages
                    continue
                _, _, readings = read_task_result(result.output, result.examples)
                if self.strategy.reports_loss:
                    unread += readings
                if len(unread) >= _READINGS_PER_SYNC:
                    totals.add(*to_host([unread]))
                    unread = []
        totals.add(*to_host([unread]))
        return totals.reduce(self._world)

    @contextmanager
    def forward_passes(
        self, setup: EvalSetup, key: str, dataset: Any, *, in_order: bool = False
    ) -> Iterator[Iterator[BatchResult | None]]:
        """Run the task over a dataset, in eval mode and without gradients. This is collective.

        The iterator has an item for each global batch, which is None where this rank got no example of it.
        """
        model = self.strategy.model
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            results = self._results(setup, key, dataset, in_order)
            with torch.no_grad(), collector(enabled=True), closing(results):
                yield results
        finally:
            self.strategy.reshard()
            for module, mode in modes.items():
                module.training = mode

    def _results(
        self, setup: EvalSetup, key: str, dataset: Any, in_order: bool
    ) -> Generator[BatchResult | None, None, None]:
        strategy = self.strategy
        seed = derive_seed(self.seed, key)
        batches = eval_batches(dataset, setup.data, setup.split, seed, f"data.{key}", self._world, in_order)
        with closing(batches):
            for number, batch in enumerate(batches):
                (microbatch,) = batch.microbatches
                output = None
                # A rank with no examples runs its filler only if the others need it in their forward pass.
                if strategy.lockstep or not microbatch.filler:
                    reseed_with_device(derive_seed(seed, number, strategy.data_rank), self._world.device)
                    on_device = move_batch(microbatch.batch, self._world.device, self.precision.input_dtype)
                    with self._autocast:
                        output = strategy.forward(setup.task, on_device)
                if microbatch.filler and isinstance(output, Loss):
                    take_readings(output)  # This empties torchmetrics objects, which would count the filler later.
                yield None if microbatch.filler else BatchResult(output, microbatch.size)

    def check_objective(self, setup: EvalSetup) -> None:
        """Refuse, before training, a validation metric that the task does not report. This is collective."""
        metric = self.objective.metric
        if self.best or self.objective == Objective() or metric.startswith("train/"):
            return
        require(setup.data.named("val"), f"objective.metric is {metric}, but data.val is not set.")
        if metric not in self.score(setup, "val", max_batches=1):  # One batch usually shows it.
            reported = self.score(setup, "val")
            require(metric in reported, self._not_reported(reported))

    def update_best(self, metrics: Mapping[str, float], step: int, *, trained: bool) -> bool:
        """Take the run's latest metrics as the best if their objective is. Returns whether it was.

        Once some update has been applied, which `trained` says, an objective that never shows up fails the run.
        """
        objective = self.objective
        score = metrics.get(objective.metric)
        if score is None and self.best is None and objective != Objective() and trained:
            raise RunError(f"{self._not_reported(metrics)} {suggest(objective.metric, metrics)}")
        if objective.cost(score) >= objective.cost(self.best["value"] if self.best else None):
            return False
        self.best = {
            "step": step,
            "metric": objective.metric,
            "direction": objective.direction,
            "value": score,
            "metrics": dict(metrics),
            "checkpoint": str(RunDir(Path()).checkpoint(step)),
        }
        return True

    def forget_best(self) -> None:
        """Start again, because scores on other data cannot be compared with the best."""
        self.best = None

    def _not_reported(self, reported: Mapping[str, float]) -> str:
        metric = self.objective.metric
        return f"objective.metric is {metric}, which the task does not report. It reports: {', '.join(reported)}."

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "evaluated_at": self.evaluated_at or 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        best = state["best"]
        same_objective = best and Objective(best["metric"], best["direction"]) == self.objective
        self.best = best if same_objective else None
        # The format has 0 for "never". A validation at step 0 shows in the best that it set.
        self.evaluated_at = state["evaluated_at"] or (0 if best else None)
