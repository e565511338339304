"""`mode=predict`: running the model over datasets, and writing each example's output once and in order."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from framework.core.errors import RunError, require
from framework.core.files import new_directory
from framework.core.loss import Task
from framework.core.tasks import call_model
from framework.data import Data
from framework.engine.evaluator import EvalSetup, Evaluator
from framework.metrics.predictions import Predictions, columns
from framework.parallel.strategy import ParallelStrategy

_BATCHES_PER_GATHER = 8


class ModelOutputs:
    """The default `predict`, which returns what the model does. It has a task's two parts, so a pipeline can run it."""

    def __init__(self, task: Task):
        self.task = task
        self.inputs = getattr(task, "inputs", None)

    def loss(self, outputs: Any, batch: Any) -> Any:
        """Pass the model's outputs on."""
        return outputs

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if self.inputs or isinstance(batch, Tensor):
            return call_model(model, self.inputs(batch) if self.inputs else batch)
        if isinstance(batch, list | tuple) and len(batch) == 1:
            return model(batch[0])
        # Only the task knows how to call the model, so it is run for the sake of that call.
        seen: list[Any] = []
        with model.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs)):
            self.task(model, batch)
        if len(seen) != 1:
            raise RunError(f"The task calls the model {len(seen)} times. Set predict to a function of (model, batch).")
        return seen[0]


def datasets_to_predict(data: Data) -> dict[str, Any]:
    """The datasets of the first split that has any: `predict`, `test` or `val`."""
    datasets = data.named("predict") or data.named("test") or data.named("val")
    require(datasets, "mode=predict needs data.predict, data.test or data.val.")
    return datasets


def write_predictions(
    evaluator: Evaluator, strategy: ParallelStrategy, setup: EvalSetup, datasets: Mapping[str, Any], directory: Path
) -> int:
    """Write the outputs of `setup.task`, and on rank 0 return the number of examples. This is collective."""
    world = strategy.world
    count = 0
    with new_directory(directory) if world.is_rank0 else nullcontext(directory) as draft:
        for key, dataset in datasets.items():
            _, _, name = key.partition("/")
            folder = draft / name.replace("/", "_").replace("..", "_")
            world.broadcast_from_rank0(partial(folder.mkdir, exist_ok=True))
            writer = Predictions(folder)
            with evaluator.forward_passes(setup, key, dataset, in_order=True) as results:
                tables = (columns(r.output, r.examples) if r and strategy.reports_loss else None for r in results)
                while mine := list(islice(tables, _BATCHES_PER_GATHER)):
                    for of_each_rank in zip(*world.gather_object(mine)):
                        for table in filter(None, of_each_rank):
                            writer.add(table)
            writer.close()
            count += writer.count
    return count
