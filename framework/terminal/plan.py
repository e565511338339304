"""The few lines that say what is about to happen."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch.optim import Optimizer

from framework.core.catalog import Catalog, count_parameters
from framework.core.timeline import Timeline
from framework.data.batch_split import BatchSplit
from framework.optim import Precision
from framework.parallel.strategy import ParallelStrategy
from framework.terminal.console import aligned


def describe_plan(
    *,
    step: int,
    stage_names: Sequence[str],
    stage: int,
    strategy: ParallelStrategy,
    catalog: Catalog,
    optimizers: Sequence[Optimizer],
    precision: Precision,
    split: BatchSplit,
    timeline: Timeline,
    source: str | None,
    directory: Path,
) -> str:
    """The lines that open a stage: its model, device, batch and length."""
    title = f"Continuing from step {step:,}" if step else "Training"
    if stage_names:
        title += f", stage {stage_names[stage]} ({stage + 1} of {len(stage_names)})"
    parameters = _plural(count_parameters(catalog), "parameter")
    if (trainable := count_parameters(entry for entry in catalog if entry.group)) < count_parameters(catalog):
        parameters += f" ({trainable:,} trainable)"
    device = strategy.world.device
    hardware = f"cpu, {_plural(torch.get_num_threads(), 'thread')}"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    optimizer_names = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    rows = {
        "model": f"{type(strategy.model).__name__}, {parameters}, {optimizer_names}",
        "device": f"{hardware}, {precision.compute(device)}, {strategy.description}",
        "batch": describe_batch(split),
        "length": describe_length(timeline),
    }
    if source:
        rows["weights"] = source
    rows["directory"] = str(directory)
    return f"{title}\n{aligned(rows)}"


def describe_batch(split: BatchSplit) -> str:
    """Such as `64 = 2 ranks × 4 microbatches × 8 examples`."""
    size = _plural(split.micro_size, "example")
    if split.batch_size % (split.ranks * split.microbatches):
        size = f"up to {size}"
    microbatches = _plural(split.microbatches, "microbatch", "microbatches")
    return f"{split.batch_size:,} = {_plural(split.ranks, 'rank')} × {microbatches} × {size}"


def describe_length(timeline: Timeline) -> str:
    """Such as `120 steps (3 epochs of 40 steps)`."""
    if timeline.total.unit != "steps":
        return str(timeline.duration)
    steps = _plural(timeline.end, "step")
    if per_epoch := timeline.epoch_steps:
        return f"{steps} ({timeline.end / per_epoch:.3g} epochs of {_plural(per_epoch, 'step')})"
    return steps


def _plural(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
