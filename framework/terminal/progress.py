"""The plan that opens a stage, and the progress through it: a bar on a terminal, and plain lines elsewhere."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import torch
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from torch.optim import Optimizer

from framework.core.catalog import Catalog
from framework.core.timeline import Timeline
from framework.data.batch_split import BatchSplit
from framework.optim import Precision
from framework.parallel.strategy import ParallelStrategy
from framework.terminal.console import FILE_ONLY, aligned, clock, console, listing, number

log = logging.getLogger(__name__)
_QUIET_SECONDS = 5  # between two plain lines about training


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
    total = sum(entry.parameter.numel() for entry in catalog)
    trainable = sum(entry.parameter.numel() for entry in catalog if entry.group)
    parameters = _plural(total, "parameter")
    if trainable < total:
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


class Counts(Protocol):
    """The counts that the bar's thread may read at any moment."""

    step: int
    examples: int


class ProgressDisplay:
    """Shows how training goes. The bar reads the counts when it is drawn, so a step does nothing for it."""

    def __init__(self, counts: Counts):
        self._counts = counts
        self._metrics: Mapping[str, float] = {}
        self._last_line_at = -math.inf

    def follow(self, timeline: Timeline) -> None:
        """Measure the speed and the time left over this stage, from now on."""
        self._began = time.monotonic()
        self._examples_before = self._counts.examples
        self._fraction_before = timeline.fraction
        self._timeline = timeline

    @contextmanager
    def shown(self, on_this_rank: bool) -> Iterator[None]:
        """Draw the bar while the block runs, if the output is a terminal."""
        bar = Live(console=console, get_renderable=self._bar, refresh_per_second=4, transient=True)
        with bar if on_this_rank and console.is_terminal else nullcontext():
            yield

    def show_training(self, metrics: Mapping[str, float]) -> None:
        """Take a row of training metrics. Now and then, that makes a line of the log."""
        self._metrics = metrics
        if time.monotonic() - self._last_line_at >= _QUIET_SECONDS:
            self._last_line_at = time.monotonic()
            log.info("%s", self._status(self._timeline.fraction), extra=FILE_ONLY if console.is_terminal else None)

    def show_evaluation(self, metrics: Mapping[str, float], is_best: bool) -> None:
        """Log a line with the validation metrics, if there are any."""
        if metrics:
            log.info("step %s  %s%s", f"{self._counts.step:,}", listing(metrics), "  (best)" if is_best else "")

    def _bar(self) -> Table:
        done = self._timeline.last_fraction
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(1, done, width=20), Text(self._status(done), no_wrap=True))
        return row

    def _status(self, done: float) -> str:
        parts = [f"step {self._counts.step:,} ({done:.0%})"]
        for label, name in {"loss": "train/loss", "lr": "lr"}.items():
            if name in self._metrics:
                parts.append(f"{label} {number(self._metrics[name])}")
        elapsed = max(time.monotonic() - self._began, 1e-9)
        rate = (self._counts.examples - self._examples_before) / elapsed
        parts.append(f"{rate:,.{0 if rate >= 100 else 1}f} examples/s")
        if self._fraction_before < done < 1:
            parts.append(f"{clock(elapsed * (1 - done) / (done - self._fraction_before))} left")
        return "  ".join(parts)
