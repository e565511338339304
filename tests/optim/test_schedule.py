"""Phase schedules give the rates that they describe, and torch's schedulers act as they do in a plain loop."""

import math
import random
from decimal import Decimal
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.optim import lr_scheduler

from framework import ConfigError, Loss, Schedule
from framework.core.timeline import Timeline
from framework.optim import TorchSchedule
from tests.jobs import Tagger, assert_weights, classifying, plain_loop, rows, run_in_pieces, sequences, tag, tagging


def timeline(duration, epoch_steps=100):
    return Timeline(duration, epoch_steps, 1)


def rates(directory="run"):
    return [row["lr"] for row in rows(directory, "lr")]


def test_clock_time_cannot_decide_the_weights():
    with pytest.raises(ConfigError, match="cannot be in clock time"):
        classifying(duration="30min")
    with pytest.raises(ConfigError, match="cannot be in clock time"):
        Schedule().then("1min", to=0)


@pytest.mark.parametrize("seed", range(30))
def test_random_phases_follow_the_formula(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, draw.randint(2, 30)]) for _ in range(draw.randint(1, 4))]
    total, rest = sum(lengths) + 1, draw.randrange(len(lengths) + 1)
    if rest < len(lengths):
        lengths[rest] += 1
    schedule, expected, value = Schedule(0.3), [], 0.3
    for place, length in enumerate(lengths):
        target, curve = draw.uniform(0.01, 2), draw.choice(["linear", "cosine", "exponential", "power"])
        by_end = place < rest and draw.random() < 0.5
        extent = {"until": len(expected) + length} if by_end else {"duration": "rest" if place == rest else length}
        schedule = schedule.then(**extent, to=target, curve=curve, power=3)
        for p in (step / length for step in range(length)):
            mix = {"linear": p, "cosine": math.sin(p * math.pi / 2) ** 2, "power": p**3, "exponential": p}[curve]
            logs = math.exp((1 - mix) * math.log(value) + mix * math.log(target))
            expected.append(logs if curve == "exponential" else (1 - mix) * value + mix * target)
        value = target
    curve = schedule.plan(timeline(total))
    assert [curve(step) for step in range(total + 2)] == pytest.approx(expected + [value] * (total + 2 - len(expected)))


@pytest.mark.parametrize(
    ("warmup", "expected"), [(0, [1, 0.75, 0.5, 0.25]), (1, [0.2, 1, 2 / 3, 1 / 3]), (4, [0.2, 0.4, 0.6, 0.8])]
)
def test_warm_ups_of_no_steps_one_step_and_the_whole_run(warmup, expected):
    examples = sequences(4)
    tagging(examples, 2, 4, scheduler=Schedule(0.2).then(warmup, to=1).then("rest", to=0)).run()
    assert rates() == pytest.approx([0.01 * each for each in expected])
    assert_weights("run", plain_loop(Tagger, examples, 2, 4, multiplier=lambda step: [*expected, 0][step])[0], 1e-11)


def test_a_warm_up_longer_than_the_run_is_refused_before_training(tmp_path):
    with pytest.raises(ConfigError, match="phase1 ends at 5 steps, but the run has only 4"):
        tagging(sequences(4), 2, 4, scheduler=Schedule(0.2).then(5, to=1).then("rest", to=0)).run()
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_the_table_on_the_device_is_refilled(monkeypatch):
    monkeypatch.setattr("framework.optim.learning_rates.TABLE_ROWS", 3)
    examples = sequences(4)
    tagging(examples, 2, 10, scheduler=Schedule(0.1).then("rest", to=1), log_every=50).run()
    assert_weights("run", plain_loop(Tagger, examples, 2, 10, multiplier=lambda step: 0.1 + 0.09 * step)[0], 1e-11)


def test_phases_can_step_by_epoch():
    run_in_pieces(
        partial(tagging, sequences(6), 2, "3epochs", scheduler=Schedule(step_on="epoch").then("rest", to=0.1)), 4
    )
    assert rates() == pytest.approx([0.01] * 3 + [0.007] * 3 + [0.004] * 3)


def test_a_run_and_its_schedule_can_go_by_tokens():
    examples = sequences(40)
    tagging(examples, 2, "100tokens", scheduler=Schedule().then("rest", to=0)).run()
    seen = [0]
    while seen[-1] < 100:
        seen.append(seen[-1] + sum(len(each["labels"]) for each in examples[2 * len(seen) - 2 : 2 * len(seen)]))
    assert rates() == pytest.approx([0.01 * (1 - count / 100) for count in seen[:-1]])


def test_phases_in_mixed_units_end_where_their_sum_says_and_move_one_way():
    draw = random.Random(0)
    refused = 0
    for _ in range(300):
        epoch, steps = draw.randint(1, 20), draw.randint(1, 100)
        schedule, end, marks = Schedule(0.5), Decimal(0), [(0, 0.5)]
        for _ in range(draw.randint(1, 4)):
            n, target = draw.randint(0, 40), draw.uniform(0.01, 2)
            lengths = {n: n, f"{n}%": Decimal(n * steps) / 100, f"{n / 20}epochs": Decimal(n * epoch) / 20}
            duration, length = draw.choice(list(lengths.items()))
            curve = draw.choice(["linear", "cosine", "exponential", "power"])
            schedule, end = schedule.then(duration, to=target, curve=curve), end + length
            marks.append((math.ceil(end), target))
        run = Timeline(steps, epoch, 4)
        if end > steps:
            refused += 1
            with pytest.raises(ConfigError, match=f"the run has only {steps}"):
                schedule.plan(run)
            continue
        rate = schedule.plan(run)
        for (first, begin), (last, target) in pairwise(marks):
            values = [*map(rate, range(first, last)), target]
            assert values[0] == pytest.approx(begin if last > first else target)
            assert values == sorted(values, reverse=target < begin) and len(set(values)) == len(values)
        assert rate(marks[-1][0]) == rate(10**9) == marks[-1][1]
    assert 30 < refused < 270


@pytest.mark.parametrize(
    ("scheduler", "length"),
    [
        (partial(lr_scheduler.OneCycleLR, max_lr=0.05), {"total_steps": 10}),
        (lr_scheduler.CosineAnnealingLR, {"T_max": 10}),
        (partial(lr_scheduler.MultiStepLR, milestones=[2, 7]), {}),
        (partial(lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.1, step_size_up=3), {}),
    ],
)
def test_torch_schedulers_act_as_in_a_plain_loop(scheduler, length, monkeypatch):
    examples = sequences(8)
    run_in_pieces(partial(tagging, examples, 4, 10, scheduler=scheduler), 4)
    monkeypatch.setattr(lr_scheduler, "LambdaLR", lambda optimizer, _: scheduler(optimizer, **length))
    model, expected = plain_loop(Tagger, examples, 4, 10)
    assert rates() == [row["lr"] for row in expected]
    assert_weights("run", model, 1e-11)


def test_a_torch_scheduler_is_not_stepped_past_its_end():
    tagging(sequences(4), 2, 8, scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=5)).run()
    assert len(set(rates()[4:])) == 1


def test_a_torch_scheduler_can_step_by_epoch():
    schedule = TorchSchedule(partial(lr_scheduler.ExponentialLR, gamma=0.5), step_on="epoch")
    run_in_pieces(partial(tagging, sequences(4), 2, "3epochs", scheduler=schedule), 2, 3)
    assert rates() == [0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025]


def test_plateau_follows_the_objective_across_a_resume():
    def task(model, batch):
        loss = tag(model, batch)
        return loss if model.training else Loss(torch.tensor(1.0), 1)

    options = {"scheduler": partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=1), "evaluate_every": 1}
    run_in_pieces(partial(tagging, sequences(4), 2, 7, task=task, data={"val": sequences(2)}, **options), 2, 4)
    assert rates() == [0.01, 0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025]
