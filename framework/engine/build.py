"""What every mode does first: build the model under the seed, put it on the ranks, load weights and make the data."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from framework.checkpoint.reader import Checkpoint
from framework.core.catalog import Catalog
from framework.core.errors import require
from framework.core.loss import Task
from framework.core.objective import Objective
from framework.core.seeds import seed_everything
from framework.data import Data
from framework.data.text import characters
from framework.distributed.world import World
from framework.engine.evaluator import Evaluator
from framework.engine.settings import Settings
from framework.engine.stages import StageConfig
from framework.engine.weights import LoadedSource, load_source
from framework.optim.optimizers import SET_FROM_OUTSIDE
from framework.optim.precision import DTYPES
from framework.parallel.parallelize import parallelize
from framework.parallel.strategy import ParallelStrategy
from framework.rundir.directory import RunDir


@dataclass(frozen=True)
class Experiment:
    """The user's objects, made and in place."""

    strategy: ParallelStrategy  # It holds the model.
    catalog: Catalog
    objective: Objective
    stages: list[StageConfig]
    source: str | None  # words that say which weights were loaded
    characters: str | None  # what the token numbers stand for, where the data is text


def build_experiment(settings: Settings, world: World, run_dir: RunDir, saved: Checkpoint | None = None) -> Experiment:
    """Make the user's objects. The source is not loaded if `saved`, the checkpoint to resume, has all the weights."""
    settings.check_layout(world.size)
    strategy = _build_model(settings, world)
    catalog = Catalog(strategy.model)
    objective = Objective(settings.objective) if isinstance(settings.objective, str) else settings.objective

    source = LoadedSource()
    if saved is None or saved.shared()["omitted"]:
        source = load_source(strategy.model, settings, world, run_dir)

    stages = []
    made: dict[int, Data] = {}  # Stages that share their data setting share the object too.
    for stage in settings.full_stages():
        if id(stage.data) not in made:
            made[id(stage.data)] = make_data(stage.data, settings.seed)
        _place_task(stage.task, settings, world)
        stage.data = made[id(stage.data)]
        stages.append(StageConfig(**vars(stage)))

    in_data = characters(made.values())
    in_weights = saved.shared().get("characters") if saved else source.characters
    require(
        None in (in_weights, in_data) or in_weights == in_data,
        "The weights were trained on a text with other characters, so the tokens would change their meaning. "
        f"Set data.vocabulary to a file with exactly these: {str(in_weights)[:200]!r}",
    )
    return Experiment(strategy, catalog, objective, stages, source.description, in_data)


def build_evaluator(settings: Settings, experiment: Experiment, averaging_callback: Any = None) -> Evaluator:
    """Make the evaluator. It validates with the `parameter_state()` of the averaging callback, if there is one."""
    return Evaluator(
        strategy=experiment.strategy,
        catalog=experiment.catalog,
        precision=settings.precision,
        objective=experiment.objective,
        seed=settings.seed,
        max_batches=settings.evaluate_batches,
        averaged_weights=averaging_callback.parameter_state if averaging_callback else None,
    )


def _build_model(settings: Settings, world: World) -> ParallelStrategy:
    precision = settings.precision
    gradient_dtype = DTYPES[precision.gradients] if precision.gradients else None
    seed_everything(settings.seed)
    strategy = parallelize(
        settings.model, world, settings.parallel, precision.prepare, gradient_dtype, settings.compile
    )
    # Pretrained models arrive wholly in eval mode, and would train without dropout. A mix of modes is taken as meant.
    if not any(module.training for module in strategy.model.modules()):
        strategy.model.train()
    return strategy


def make_data(source: Data | Callable[[], Data] | None, seed: int) -> Data:
    """The `data` setting as an object. A function is called under the seed."""
    if isinstance(source, Data):
        return source
    require(callable(source), "data must be a framework.Data, such as Data(train=dataset, batch_size=32).")
    assert source is not None
    seed_everything(seed)
    data = source()
    require(isinstance(data, Data), f"data must be a framework.Data, not {type(data).__name__}.")
    return data


def _place_task(task: Task | None, settings: Settings, world: World) -> None:
    if isinstance(task, nn.Module):
        trainable = [name for name, parameter in task.named_parameters() if parameter.requires_grad]
        names = ", ".join(trainable[:3])
        require(
            not trainable,
            f"The task has trainable parameters ({names}). Move them into the model, or freeze them.",
        )
    if to := getattr(task, "to", None):
        to(world.device, settings.precision.input_dtype)


@contextmanager
def left_as_given(settings: Settings, catalog: Catalog) -> Iterator[None]:
    """Undo what freezing and schedules do to the caller's objects, which a later call would take for their settings."""
    with ExitStack() as undo:
        for entry in catalog:
            undo.callback(entry.parameter.requires_grad_, entry.parameter.requires_grad)
        if isinstance(settings.optimizer, Optimizer):
            for group in settings.optimizer.param_groups:
                undo.callback(group.update, {key: copy.copy(group[key]) for key in group.keys() & SET_FROM_OUTSIDE})
        scheduler = getattr(settings.scheduler, "scheduler", settings.scheduler)
        if isinstance(scheduler, LRScheduler):
            undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
        yield
