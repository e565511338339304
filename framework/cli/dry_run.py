"""`dry_run=true`: each job's batch arithmetic, length and schedule. Data is opened, but no model is made."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from framework.config.instantiate import instantiate
from framework.config.job import Job
from framework.core.errors import ConfigError
from framework.core.objective import Objective
from framework.core.timeline import Progress, Timeline
from framework.data.loader import open_source, split_batch
from framework.distributed.world import World
from framework.engine.build import make_data
from framework.engine.plan import batch_arithmetic, length
from framework.engine.settings import Stage
from framework.optim import Schedule, TorchSchedule
from framework.optim.groups import construct
from framework.optim.torch_schedule import SchedulerDriver
from framework.terminal.console import aligned, console, number

_WIDTH, _HEIGHT = 60, 5
_BARS = " ▁▂▃▄▅▆▇█"
_MOST_PLOTS = 6


def dry_run(jobs: Mapping[str, Job]) -> int:
    rows: dict[str, str] = {}
    plots: dict[str, list[str]] = {}
    opened: dict[str, Any] = {}  # jobs with the same data share it
    for label, job in jobs.items():
        settings = instantiate(job)
        degrees = settings.parallel.degrees(job.settings["ranks"])
        for name, stage in zip(settings.stages or [""], settings.full_stages()):
            key = json.dumps([name, [item for item in job.settings.items() if "data." in item[0]]], default=str)
            title = f"{label}, stage {name}" if name else label
            try:
                if key not in opened:
                    data = make_data(stage.data, settings.seed)
                    source = open_source(data.training_set(), data, 0, "data.train", World(torch.device("cpu")))
                    opened[key] = (data.batch_size, source.epoch_steps)
                batch_size, epoch_steps = opened[key]
                timeline = Timeline(Progress(), stage.duration, epoch_steps, batch_size)
                plots.setdefault(_plot(_rates(stage, timeline), timeline), []).append(title)
            except ConfigError as error:
                raise ConfigError(f"In the job {title}: {job.located(error)}") from error
            least = degrees["pipeline"] * (degrees["pipeline"] > 1)
            division = split_batch(batch_size, settings.accumulation, 0, degrees["replicate"] * degrees["shard"], least)
            rows[title] = f"batch {batch_arithmetic(division)}; {length(timeline, stage.duration)}"
    console.print(f"{len(jobs)} valid job{'s' * (len(jobs) > 1)}; nothing was trained or written\n{aligned(rows)}")
    for plot, titles in list(plots.items())[:_MOST_PLOTS]:
        console.print(
            f"\nLearning rate of {titles[0]}" + f" and {len(titles) - 1} more" * (len(titles) > 1) + f"\n{plot}"
        )
    if len(plots) > _MOST_PLOTS:
        console.print(f"\n{len(plots) - _MOST_PLOTS} more schedules are not shown.")
    return 0


def _rates(stage: Stage, timeline: Timeline) -> list[float]:
    """The base rate at evenly spaced points, if no update is skipped and no plateau is met."""
    assert stage.optimizer is not None
    optimizer = construct(stage.optimizer, [{"params": [torch.zeros(1, 1, requires_grad=True)]}])
    group, schedule = optimizer.param_groups[0], stage.scheduler
    assert isinstance(schedule, Schedule | TorchSchedule)
    stride = (timeline.epoch_steps or 1) if schedule.step_on == "epoch" else 1
    points = [(timeline.end - 1) * place // (_WIDTH - 1) // stride for place in range(_WIDTH)]
    if not isinstance(schedule, TorchSchedule):
        curve = schedule.plan(timeline)
        return [(group["lr"] or 0) * curve(point * stride) for point in points]
    driven, rates = SchedulerDriver(schedule, [optimizer], Objective()), []
    driven.replay(None if timeline.total.unit == "tokens" else -(-timeline.end // stride))
    for point in points:
        while driven.steps < point and timeline.total.unit != "tokens":
            driven.advance()
        rates.append(group["lr"])
    return rates


def _plot(rates: list[float], timeline: Timeline) -> str:
    peak = max(rates) or 1
    lines = []
    for row in reversed(range(_HEIGHT)):
        bars = (_BARS[min(8, max(0, round((rate / peak * _HEIGHT - row) * 8)))] for rate in rates)
        axis = number(float(max(rates))) if row == _HEIGHT - 1 else "0" * (row == 0)
        lines.append(f"{axis:>10} │{''.join(bars)}")
    return "\n".join([*lines, f"{'':>10}  0{f'{timeline.end:,} {timeline.total.unit}':>{_WIDTH - 1}}"])
