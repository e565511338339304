"""Counters by themselves, with made-up updates."""

import math
import random

import pytest
import torch

from framework import RunError
from framework.distributed.world import World
from framework.engine.counters import Counters, UnreadUpdate
from framework.metrics.totals import Reading


def step(counters, norm=1.0, weight=4.0, total=2.0, skip_reason=None):
    readings = [Reading("loss", "mean", torch.tensor(total), weight)]
    counters.count_update(UnreadUpdate(counters.step + 1, True, torch.tensor(norm), weight, readings, skip_reason, 1))
    counters.count_step(examples=3, fetch_seconds=0)


def test_every_count_is_true_whenever_it_is_read():
    draw = random.Random(0)
    counters = Counters(max_non_finite=10**6)
    expected = dict.fromkeys(("updates", "skipped", "tokens", "non_finite", "schedule_clock"), 0)
    for _ in range(3000):
        norm = draw.choice([1.0, 1.0, math.nan])
        weight = draw.choice([0, 3, 5])
        skip_reason = draw.choice([None, None, None, "asked"])
        step(counters, norm, weight, skip_reason=skip_reason)
        expected["tokens"] += weight
        if weight and not skip_reason and norm == 1:
            expected |= {"updates": expected["updates"] + 1, "schedule_clock": expected["updates"] + 1, "non_finite": 0}
        else:
            expected["skipped"] += 1
            expected["non_finite"] += bool(weight and not skip_reason)
        if draw.random() < 0.05:
            name = draw.choice(list(expected))
            assert getattr(counters, name) == expected[name]


def test_the_device_is_not_read_until_someone_asks():
    counters = Counters(max_non_finite=2)
    for _ in range(5):
        step(counters, norm=math.inf)
    assert (counters.step, counters.examples) == (5, 15)
    with pytest.raises(RunError, match="not finite in 2 steps in a row, up to step 2"):
        _ = counters.updates


def test_a_state_dict_carries_unread_updates_and_half_filled_metrics():
    first, second = Counters(20), Counters(20)
    step(first, weight=1.0, total=3.0)
    second.load_state_dict(first.state_dict())
    step(second, weight=3.0, total=1.0)
    assert (second.step, second.updates, second.tokens) == (2, 2, 4)
    assert second.take_training_metrics(World(torch.device("cpu"))) == {"train/loss": 1.0}
