"""Durations and intervals are laid over a run exactly."""

import math
import random
from decimal import Decimal

from framework.core.timeline import Interval, Position, Timeline


def timeline(duration, epoch_steps=100):
    return Timeline(duration, epoch_steps, 1)


def test_durations_convert_exactly():
    for share in range(1, 101):
        assert Interval(f"{share}%", timeline(100)).length == share
    for hundredths in range(1, 400):
        assert timeline(f"{hundredths / 100}epochs").end == hundredths


def test_an_interval_is_due_at_its_multiples_wherever_the_run_resumes():
    draw = random.Random(0)
    for _ in range(200):
        epoch, steps, amount = draw.randint(1, 12), draw.randint(1, 60), Decimal(draw.randint(1, 300)) / 100
        lengths = {f"{amount}epochs": amount * epoch, f"{amount * 10}%": amount * steps / 10, 7: Decimal(7)}
        every, length = draw.choice(list(lengths.items()))
        progress, due = Position(), []
        run = Timeline(steps, epoch, 4, progress, progress)
        interval = Interval(every, run)
        for step in range(1, steps + 1):
            progress.step, progress.epoch, progress.cursor = step, step // epoch, step % epoch * 4
            if interval.is_due():
                due.append(step)
                interval.restart()
            if draw.random() < 0.2:
                interval = Interval(every, run)
        assert due == list(range(math.ceil(length), steps + 1, math.ceil(length)))
