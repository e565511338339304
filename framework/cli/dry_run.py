"""`dry_run=true`, which shows each job's batch arithmetic, length and schedule. It opens data, but makes no model."""

import json
import math
from collections.abc import Mapping

import torch

from framework.config.instantiate import instantiate
from framework.config.job import Job
from framework.core.errors import ConfigError
from framework.core.objective import Objective
from framework.core.timeline import Timeline
from framework.data.batch_split import split_batch
from framework.data.loader import open_source
from framework.distributed.world import World
from framework.engine.build import make_data
from framework.engine.settings import Stage
from framework.optim import Schedule, TorchSchedule
from framework.optim.groups import construct
from framework.optim.schedule import SchedulerDriver
from framework.terminal.console import aligned, console, number
from framework.terminal.progress import describe_batch, describe_length

_PLOT_WIDTH = 60
_PLOT_HEIGHT = 5
_BARS = " ▁▂▃▄▅▆▇█"
_MOST_PLOTS = 6


def dry_run(jobs: Mapping[str, Job]) -> None:
    """Print a row for each stage of each job, under the job's label, and plot each distinct learning-rate schedule."""
    rows: dict[str, str] = {}
    titles_by_plot: dict[str, list[str]] = {}
    # The batch size and the steps in an epoch. Jobs with the same data settings open the data once.
    sizes: dict[str, tuple[int, int | None]] = {}
    for label, job in jobs.items():
        settings = instantiate(job)
        degrees = settings.parallel.degrees(job.settings["ranks"])
        data_ranks = degrees["replicate"] * degrees["shard"]
        least_microbatches = degrees["pipeline"] if degrees["pipeline"] > 1 else 0
        data_settings = {key: value for key, value in job.settings.items() if "data." in key}
        for name, stage in zip(settings.stages or [""], settings.full_stages()):
            title = f"{label}, stage {name}" if name else label
            data_key = json.dumps([name, data_settings], default=str)
            try:
                if data_key not in sizes:
                    data = make_data(stage.data, settings.seed)
                    source = open_source(data.training_set(), data, 0, "data.train", World(torch.device("cpu")))
                    sizes[data_key] = (data.batch_size, source.epoch_steps)
                batch_size, epoch_steps = sizes[data_key]
                timeline = Timeline(stage.duration, epoch_steps, batch_size)
                plot = _plot(_learning_rates(stage, timeline), timeline)
            except ConfigError as error:
                raise ConfigError(f"In the job {title}: {job.located(error)}") from error
            titles_by_plot.setdefault(plot, []).append(title)
            split = split_batch(batch_size, settings.accumulation, 0, data_ranks, least_microbatches)
            rows[title] = f"batch {describe_batch(split)}; {describe_length(timeline)}"

    count = f"{len(jobs)} valid jobs" if len(jobs) > 1 else "1 valid job"
    console.print(f"{count}; nothing was trained or written\n{aligned(rows)}")
    for plot, (first, *others) in list(titles_by_plot.items())[:_MOST_PLOTS]:
        whose = f"{first} and {len(others)} more" if others else first
        console.print(f"\nLearning rate of {whose}\n{plot}")
    if len(titles_by_plot) > _MOST_PLOTS:
        console.print(f"\n{len(titles_by_plot) - _MOST_PLOTS} more schedules are not shown.")


def _learning_rates(stage: Stage, timeline: Timeline) -> list[float]:
    """Compute the base learning rate for each column of the plot, as if no update were skipped and no plateau met."""
    assert stage.optimizer is not None
    optimizer = construct(stage.optimizer, [{"params": [torch.zeros(1, 1, requires_grad=True)]}])
    (group,) = optimizer.param_groups
    schedule = stage.scheduler
    assert isinstance(schedule, Schedule | TorchSchedule)
    stride = (timeline.epoch_steps or 1) if schedule.step_on == "epoch" else 1
    scheduler_steps = [(timeline.end - 1) * column // (_PLOT_WIDTH - 1) // stride for column in range(_PLOT_WIDTH)]
    if not isinstance(schedule, TorchSchedule):
        curve = schedule.plan(timeline)
        return [(group["lr"] or 0) * curve(step * stride) for step in scheduler_steps]

    driver = SchedulerDriver(schedule, [optimizer], Objective())
    steps_are_known = timeline.total.unit != "tokens"
    driver.replay(math.ceil(timeline.end / stride) if steps_are_known else None)
    rates = []
    for step in scheduler_steps:
        while steps_are_known and driver.steps < step:
            driver.advance()
        rates.append(group["lr"])
    return rates


def _plot(rates: list[float], timeline: Timeline) -> str:
    """Draw the rates as bars of text, with the peak and the stage's length on the axes."""
    peak = max(rates)
    heights = [rate / (peak or 1) * _PLOT_HEIGHT for rate in rates]
    axis = {_PLOT_HEIGHT - 1: number(float(peak)), 0: "0"}
    lines = []
    for row in reversed(range(_PLOT_HEIGHT)):
        eighths = (min(8, max(0, round((height - row) * 8))) for height in heights)
        lines.append(f"{axis.get(row, ''):>10} │{''.join(_BARS[each] for each in eighths)}")
    end = f"{timeline.end:,} {timeline.total.unit}"
    lines.append(f"{'':>10}  0{end:>{_PLOT_WIDTH - 1}}")
    return "\n".join(lines)
