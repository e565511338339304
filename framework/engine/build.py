"""Building a run, in order: seed, model, parallelise, load weights, optimizer, data, restore."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.checkpoint.reader import Checkpoint
from framework.core.catalog import Catalog
from framework.core.errors import require
from framework.core.objective import Objective
from framework.core.seeds import derive, seed_everything
from framework.core.timeline import Progress, Timeline
from framework.data import AutoAccumulation, Data
from framework.data.loader import TrainLoader
from framework.data.text import characters
from framework.distributed.world import World
from framework.engine.ledger import Ledger
from framework.engine.listeners import Listeners
from framework.engine.live import Live
from framework.engine.logbook import Logbook
from framework.engine.run import Run
from framework.engine.settings import Settings
from framework.engine.state import restore
from framework.engine.weights import load_source
from framework.optim.gradients import Gradients
from framework.optim.groups import build_groups
from framework.optim.learning_rates import LearningRates
from framework.optim.optimizers import Optimizers
from framework.optim.precision import DTYPES
from framework.parallel.parallelize import parallelize


def build(
    settings: Settings, world: World, directory: Path, saved: Checkpoint | None = None, *, train: bool = True
) -> Run:
    settings.check_layout(world.size)
    precision = settings.precision
    seed_everything(settings.seed)
    gradient_dtype = DTYPES[precision.gradients] if precision.gradients else None
    layout = parallelize(settings.model, world, settings.parallel, precision.prepare, gradient_dtype, settings.compile)
    if not any(module.training for module in layout.model.modules()):  # as pretrained models arrive
        layout.model.train()
    catalog = Catalog(layout.model)
    objective = Objective(settings.objective) if isinstance(settings.objective, str) else settings.objective
    trainable = {entry.name for entry in catalog if entry.parameter.requires_grad}
    stages = settings.full_stages()
    run = Run(
        settings, world, directory, layout, catalog, objective, stages, precision.loss_scale(world.device), trainable
    )
    run.listeners, run.logbook, run.ledger, run.live = Listeners(run), Logbook(run), Ledger(run), Live(run)

    if saved is None or saved.shared()["omitted"]:
        load_source(run)
    made: dict[int, Data] = {}
    for stage in stages:
        if id(stage.data) not in made:
            made[id(stage.data)] = make_data(stage.data, settings.seed)
        stage.data = made[id(stage.data)]
        _place_task(stage.task, run)
    trained_on = saved.shared().get("characters") if saved else run.characters
    run.characters = characters(made.values())
    require(
        None in (trained_on, run.characters) or trained_on == run.characters,
        "The weights were trained on a text with other characters, so the tokens would change their meaning. "
        f"Set data.vocabulary to a file with exactly these: {str(trained_on)[:200]!r}",
    )
    if not train:
        run.stage = stages[-1]
        run.data = run.stage.data  # type: ignore[assignment]
        return run

    # Each stage is entered once now, so that none turns out to be wrong hours later.
    first = saved.shared()["progress"]["stage"] if saved else 0
    require(first < len(stages), f"The run was saved in stage {first + 1}, but now has {len(stages)}.")
    for number in [*range(first + 1, len(stages)), first]:
        enter_stage(run, number)
    if saved:
        restore(run, saved)
    run.feed.open()
    return run


def make_data(source: Any, seed: int) -> Data:
    if not isinstance(source, Data):
        require(callable(source), "data must be a framework.Data, such as Data(train=dataset, batch_size=32).")
        seed_everything(seed)
        source = source()
        require(isinstance(source, Data), f"data must be a framework.Data, not {type(source).__name__}.")
    return source


def _place_task(task: Any, run: Run) -> None:
    if isinstance(task, nn.Module):
        own = [name for name, parameter in task.named_parameters() if parameter.requires_grad]
        require(
            not own,
            f"The task has trainable parameters ({', '.join(own[:3])}). Move them into the model, or freeze them.",
        )
    if hasattr(task, "to"):
        task.to(run.world.device, run.settings.precision.input_dtype)


def enter_stage(run: Run, number: int) -> None:
    settings, world, progress, stage = run.settings, run.world, run.progress, run.stages[number]
    frozen = set(run.catalog.select(stage.freeze, "freeze"))
    for entry in run.catalog:
        entry.parameter.requires_grad_(entry.name in run.trainable and entry not in frozen)
    assert stage.optimizer is not None and isinstance(stage.data, Data)
    groups = build_groups(run.catalog, stage.optimizer, stage.groups or {})
    run.layout.begin_stage(overlap=not isinstance(settings.accumulation, AutoAccumulation))
    wide = any(entry.parameter.dtype == torch.float64 for entry in run.catalog)
    run.optimizers = Optimizers(groups, world.device)
    run.gradients = Gradients(groups, world, torch.float64 if wide else torch.float32, run.layout.counts)

    if getattr(run, "data", None) is not stage.data:
        run.data = stage.data
        # Data that an earlier stage has already been through comes in another order.
        spell = next(
            n for n in range(number + 1) if all(each.data is stage.data for each in run.stages[n : number + 1])
        )
        seed = derive(settings.seed, "stage", spell) if spell else settings.seed
        if hasattr(run, "feed"):
            run.feed.close()
        run.feed = TrainLoader(run.data, run.division(), seed, progress, world)
        progress.epoch = progress.cursor = 0
    run.stage, progress.stage = stage, number
    run.timeline = Timeline(progress, stage.duration, run.feed.source.epoch_steps, run.data.batch_size)
    run.rates = LearningRates(stage.scheduler, run.optimizers, run.timeline, run.objective, world.device)
    if run.rates.driven and run.rates.driven.on_plateau:
        run.require_repeatable_evaluation("scheduler=plateau")
        require(
            run.data.named("val") or not run.objective.metric.startswith("val/"),
            f"scheduler=plateau watches {run.objective.metric}, but data.val is not set.",
        )


def next_stage(run: Run) -> None:
    """Parameters keep their optimizer's state, as long as they keep that kind of optimizer."""
    progress: Progress = run.progress
    carried, watched = run.optimizers.by_parameter(), run.data.val
    run.live.end_stage()
    enter_stage(run, progress.stage + 1)
    progress.stage_start = {name: getattr(progress, name) for name in progress.stage_start}
    run.optimizers.load_by_parameter(carried)
    run.live.apply()
    if run.data.val is not watched:  # scores on other data cannot be compared
        run.best = None
