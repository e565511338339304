"""Passes over held-out data: every example once, with training left as it was."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from framework.core.errors import RunError, nearest, require
from framework.core.files import new_directory
from framework.core.loss import Loss, Microbatch
from framework.core.objective import Objective
from framework.core.seeds import derive, reseed_with_device
from framework.core.tasks import call
from framework.core.tensors import local
from framework.data.loader import eval_batches
from framework.data.spec import is_stream
from framework.distributed.garbage import collector
from framework.engine.run import Run
from framework.metrics.predictions import Predictions, columns
from framework.metrics.readings import read_task_result, take_readings, to_host
from framework.metrics.totals import Totals

_BATCHES_PER_READ = 64
_BATCHES_PER_GATHER = 8


@contextmanager
def _evaluating(run: Run) -> Iterator[None]:
    modes = {module: module.training for module in run.model.modules()}
    run.model.eval()
    try:
        with torch.no_grad(), collector(enabled=True):
            yield
    finally:
        run.layout.reshard()
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def averaged_weights(run: Run) -> Iterator[None]:
    """Have the model use the weights of the callback that offers some, such as a moving average."""
    offers = [
        each.parameter_state() for each in run.listeners.callbacks.values() if getattr(each, "averages_weights", False)
    ]
    pairs = [
        (local(run.catalog[name].parameter).data, local(other)) for offer in offers[:1] for name, other in offer.items()
    ]
    originals = [own.to("cpu", copy=True) for own, _ in pairs]
    for own, other in pairs:
        own.copy_(other)
    try:
        yield
    finally:
        for (own, _), original in zip(pairs, originals):
            own.copy_(original)


def _results(
    run: Run, key: str, dataset: Any, task: Any, in_order: bool = False
) -> Iterator[tuple[Microbatch, Any] | None]:
    """For each global batch, this rank's microbatch and what the task makes of it, if that counts."""
    layout, seed = run.layout, derive(run.settings.seed, key)
    with closing(eval_batches(dataset, run.data, run.division(), seed, f"data.{key}", run.world, in_order)) as steps:
        for number, step in enumerate(steps):
            (part,), result = step.microbatches, None
            if layout.lockstep or not part.filler:
                reseed_with_device(derive(seed, number, layout.data_rank), run.world.device)
                batch = run.to_device(part.batch)
                with run.autocast:
                    result = layout.forward(task, batch)
            if part.filler and isinstance(result, Loss):
                take_readings(result)  # empties torchmetrics objects, which would count the filler later
            yield None if part.filler else (part, result)


def evaluate(run: Run, split: str, batches: int | None = None) -> dict[str, float]:
    """The metrics of each dataset of the split. For several, `SPLIT/loss` pools them."""
    values: dict[str, float] = {}
    pooled = Totals()
    for key, dataset in run.data.named(split).items():
        totals, waiting, most = Totals(), [], batches or run.settings.evaluate_batches
        if most and not is_stream(dataset, f"data.{key}"):  # the same examples on any layout
            count = min(len(dataset), most * (run.data.eval_batch_size or run.data.batch_size))
            dataset, most = Subset(dataset, range(count)), None
        with _evaluating(run), closing(_results(run, key, dataset, run.stage.task)) as results:  # type: ignore[type-var]
            for part, result in filter(None, islice(results, most)):
                if result is not None or run.layout.reports_loss:
                    _, _, readings = read_task_result(result, part.size)
                    waiting += readings if run.layout.reports_loss else []
                if len(waiting) >= _BATCHES_PER_READ:
                    totals.add(to_host([waiting])[0])
                    waiting = []
        totals.add(to_host([waiting])[0])
        totals = totals.reduce(run.world)
        values |= totals.values(key)
        pooled.absorb({"loss": totals.entries["loss"]})
    return pooled.values(split) | values


def check_objective(run: Run) -> None:
    """Before training, see that a validation metric exists. One batch usually shows it."""
    metric = run.objective.metric
    if run.objective == Objective() or metric.startswith("train/"):
        return
    require(run.data.named("val"), f"objective.metric is {metric}, but data.val is not set.")
    if metric not in evaluate(run, "val", batches=1):
        names = evaluate(run, "val")
        require(metric in names, _no_such_metric(metric, names))


def _no_such_metric(metric: str, names: Mapping[str, float]) -> str:
    return f"objective.metric is {metric}, which the task does not report. It reports: {', '.join(names)}."


def judge(run: Run) -> tuple[float | None, bool]:
    """The objective's latest value, and whether it is the best so far."""
    objective, score = run.objective, run.latest.get(run.objective.metric)
    if score is None and run.best is None and objective != Objective() and run.progress.updates:
        raise RunError(f"{_no_such_metric(objective.metric, run.latest)} {nearest(objective.metric, run.latest)}")
    better = objective.cost(score) < objective.cost(run.best["value"] if run.best else None)
    if better:
        step = run.progress.step
        run.best = {"step": step, "metric": objective.metric, "direction": objective.direction, "value": score}
        run.best |= {"metrics": dict(run.latest), "checkpoint": f"checkpoints/step-{step:06d}"}
    return score, better


class _Outputs:
    """The default `predict`. A task of one piece is run for the sake of what its model returns."""

    def __init__(self, task: Any):
        self.task, self.inputs = task, getattr(task, "inputs", None)

    def loss(self, outputs: Any, batch: Any) -> Any:
        return outputs

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if self.inputs or isinstance(batch, Tensor):
            return call(model, self.inputs(batch) if self.inputs else batch)
        if isinstance(batch, list | tuple) and len(batch) == 1:
            return model(batch[0])
        seen: list[Any] = []
        with model.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs)):
            self.task(model, batch)
        if len(seen) != 1:
            raise RunError(f"The task calls the model {len(seen)} times. Set predict to a function of (model, batch).")
        return seen[0]


def prediction_sets(run: Run) -> dict[str, Any]:
    datasets = run.data.named("predict") or run.data.named("test") or run.data.named("val")
    require(datasets, "mode=predict needs data.predict, data.test or data.val.")
    return datasets


def predict(run: Run, datasets: Mapping[str, Any], directory: Path) -> int:
    """Gives the number of examples."""
    task, count = run.settings.predict or _Outputs(run.stage.task), 0
    with new_directory(directory) if run.world.is_rank0 else nullcontext(directory) as draft:
        for key, dataset in datasets.items():
            folder = draft / key.partition("/")[2].replace("/", "_").replace("..", "_")
            run.world.broadcast_from_rank0(partial(folder.mkdir, exist_ok=True))
            writer = Predictions(folder)
            with _evaluating(run):
                results = _results(run, key, dataset, task, in_order=True)
                rows = (
                    columns(each[1], each[0].size) if each and run.layout.reports_loss else None for each in results
                )
                while mine := list(islice(rows, _BATCHES_PER_GATHER)):
                    for batch in zip(*run.world.gather_object(mine)):
                        for part in filter(None, batch):
                            writer.add(part)
            writer.close()
            count += writer.count
    return count
