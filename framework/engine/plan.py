"""The few lines that say what is about to happen."""

import torch

from framework.core.catalog import count
from framework.core.duration import Duration, Length
from framework.core.timeline import Timeline
from framework.data.batch_split import BatchSplit
from framework.engine.run import Run
from framework.terminal.console import aligned


def _many(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def batch_arithmetic(division: BatchSplit) -> str:
    parts = division.ranks * division.microbatches
    size = f"{'up to ' * bool(division.batch_size % parts)}{_many(division.micro_size, 'example')}"
    factors = (_many(division.ranks, "rank"), _many(division.microbatches, "microbatch"), size)
    return f"{division.batch_size:,} = {' × '.join(factors)}"


def length(timeline: Timeline, duration: Length) -> str:
    if timeline.total.unit != "steps":
        return str(Duration.parse(duration))
    per_epoch = timeline.epoch_steps
    epochs = f" ({timeline.end / per_epoch:.3g} epochs of {_many(per_epoch, 'step')})" if per_epoch else ""
    return _many(timeline.end, "step") + epochs


def plan(run: Run) -> str:
    total, device = count(run.catalog), run.world.device
    trainable = count(entry for entry in run.catalog if entry.group)
    frozen = f" ({trainable:,} trainable)" if trainable < total else ""
    where = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"cpu, {_many(torch.get_num_threads(), 'thread')}"
    )
    optimizers = " and ".join(type(optimizer).__name__ for optimizer in run.optimizers.members)
    rows = {
        "model": f"{type(run.model).__name__}, {_many(total, 'parameter')}{frozen}, {optimizers}",
        "device": f"{where}, {run.settings.precision.compute(device)}, {run.layout.description}",
        "batch": batch_arithmetic(run.feed.division),
        "length": length(run.timeline, run.live.values.get("duration", run.stage.duration)),
    }
    if run.loaded:
        rows["weights"] = run.loaded
    rows["directory"] = str(run.directory)
    title = f"Continuing from step {run.progress.step:,}" if run.progress.step else "Training"
    if names := list(run.settings.stages):
        title += f", stage {names[run.progress.stage]} ({run.progress.stage + 1} of {len(names)})"
    return f"{title}\n{aligned(rows)}"
