"""Seeded properties of durations, intervals, schedules, batch division and key mapping."""

import random
from decimal import ROUND_CEILING, Decimal
from itertools import pairwise

import pytest
import torch

from framework import ConfigError, Schedule
from framework.checkpoint.keys import map_keys
from framework.core.duration import Duration
from framework.core.timeline import Interval, Position, Timeline
from framework.data import FixedAccumulation, MicroBatchAccumulation
from framework.data.loader import split_batch

UNITS = {"steps": 1, "epoch": 1, "%": 1, "tokens": 1, "s": 1, "min": 60, "hours": 3600, "d": 86400}


@pytest.fixture
def draw():
    return random.Random(0)


def ceiling(amount):
    return int(amount.to_integral_value(ROUND_CEILING))


def test_any_spelling_of_a_duration_has_its_decimal_value_and_prints_as_itself(draw):
    for _ in range(1000):
        unit = draw.choice(list(UNITS))
        amount = Decimal(draw.randint(1, 10**6)).scaleb(draw.randint(0 if unit == "steps" else -6, 6))
        number = draw.choice([f"{amount:f}", f"{amount:e}", f"{amount:,f}".replace(",", "_")])
        found = Duration.parse(draw.choice([str.upper, str.title, str])(f" {number}{' ' * draw.randrange(3)}{unit}"))
        assert found.amount == amount * UNITS[unit]
        assert Duration.parse(str(found)) == found


def test_any_text_is_a_positive_duration_or_is_refused_by_name(draw):
    pieces, accepted = [*"0159.e-+_ %,/\n٣", "9" * 29, "e99", "steps", "epochs", "min", "inf"], 0
    for _ in range(3000):
        try:
            found = Duration.parse("".join(draw.choices(pieces, k=draw.randint(0, 5))), "log.every")
        except ConfigError as error:
            assert "log.every" in str(error)
        else:
            accepted += 1
            assert found.amount > 0 and (found.unit != "steps" or found.amount == int(found.amount))
    assert accepted > 100


def test_an_interval_is_due_at_its_multiples_wherever_the_run_resumes(draw):
    for _ in range(200):
        epoch, steps, amount = draw.randint(1, 12), draw.randint(1, 60), Decimal(draw.randint(1, 300)) / 100
        lengths = {f"{amount}epochs": amount * epoch, f"{amount * 10}%": amount * steps / 10, 7: Decimal(7)}
        every, length = draw.choice(list(lengths.items()))
        progress, due = Position(), []
        timeline = Timeline(steps, epoch, 4, progress, progress)
        interval = Interval(every, timeline)
        for step in range(1, steps + 1):
            progress.step, progress.epoch, progress.cursor = step, step // epoch, step % epoch * 4
            if interval.is_due():
                due.append(step)
                interval.restart()
            if draw.random() < 0.2:
                interval = Interval(every, timeline)
        assert due == list(range(ceiling(length), steps + 1, ceiling(length)))


def test_phases_in_mixed_units_end_where_their_sum_says_and_move_one_way(draw):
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
            marks.append((ceiling(end), target))
        timeline = Timeline(steps, epoch, 4)
        if end > steps:
            refused += 1
            with pytest.raises(ConfigError, match=f"the run has only {steps}"):
                schedule.plan(timeline)
            continue
        rate = schedule.plan(timeline)
        for (first, begin), (last, target) in pairwise(marks):
            values = [*map(rate, range(first, last)), target]
            assert values[0] == pytest.approx(begin if last > first else target)
            assert values == sorted(values, reverse=target < begin) and len(set(values)) == len(values)
        assert rate(marks[-1][0]) == rate(10**9) == marks[-1][1]
    assert 30 < refused < 270


def test_a_batch_of_any_size_is_divided_evenly_and_a_pipeline_is_kept_full(draw):
    for _ in range(2000):
        batch_size, ranks, least = draw.randint(1, 200), draw.randint(1, 9), draw.choice([0, 0, 2, 4])
        accumulation = draw.choice([FixedAccumulation, MicroBatchAccumulation])(draw.randint(1, 9))
        size = draw.choice([batch_size, draw.randint(1, batch_size)])
        divisions = [split_batch(batch_size, accumulation, rank, ranks, least) for rank in range(ranks)]
        shares = [division.slices(size) for division in divisions]
        parts = [range(size)[part] for share in shares for part in share if part]
        assert sorted(index for part in parts for index in part) == list(range(size))
        assert 0 < min(map(len, parts)) >= max(map(len, parts)) - 1
        assert max(map(len, parts)) <= getattr(accumulation, "size", size)
        assert len({len(share) for share in shares}) == 1 and len(shares[0]) >= least
        held = [sum(len(range(size)[part]) for part in share if part) for share in shares]
        assert size < batch_size or max(held) - min(held) <= 1


def test_any_rule_is_refused_by_name_or_gives_tensors_of_the_shapes_it_claims(draw):
    tensors = {f"layers.{n}.{kind}": torch.randn(4, 6) for n in range(2) for kind in "qk"} | {"bias": torch.ones(6)}
    patterns = ["layers.*.q", "layers.*", "layers", "*", "bias", "!bias", "", "(", 7, ["layers.*.q", "layers.*.k"], []]
    targets = ["new", "new.*", "*.*.*", "", "bias", 3, ["a.*", "b.*"], ["a", "a"], None]
    extras = {"dim": [0, 1, -1, 5, "x", None, 0.5], "sizes": [[1, 3], [2, 4], [5, -1], [], "ab", 4, [2.0, 2.0]]}
    applied = 0
    for _ in range(1500):
        action = draw.choice(["rename", "prefix", "select", "transpose", "stack", "concat", "split"])
        rule = {action: draw.choice(patterns)}
        if action in ("rename", "stack", "concat", "split"):
            rule["to"] = draw.choice(targets)
        rule |= {key: draw.choice(values) for key, values in extras.items() if draw.random() < 0.2}
        try:
            found = map_keys(tensors, {"rule": rule})
        except ConfigError as error:
            assert "load.keys.rule" in str(error)
            continue
        applied += 1
        assert all(tuple(each[()].shape) == tuple(each.shape) for each in found.values()), rule
        if action != "select":  # no other rule may lose a number
            assert {*torch.cat([each[()].flatten() for each in found.values()]).tolist()} == {
                *torch.cat([each.flatten() for each in tensors.values()]).tolist()
            }, rule
    assert applied > 200
