"""Durations, the timeline and its intervals, against exact arithmetic."""

import math
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from framework import ConfigError
from framework.core.timeline import Duration, Interval, Position, Timeline


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        (2000, 2000, "steps"),
        (1e3, 1000, "steps"),
        ("10_000 Steps", 10_000, "steps"),
        (" 1 Epoch", 1, "epochs"),
        ("1.5epochs", Fraction(3, 2), "epochs"),
        ("5 %", 5, "%"),
        ("2e9tokens", 2 * 10**9, "tokens"),
        ("30min", 1800, "seconds"),
    ],
)
def test_durations_as_people_type_them(text, amount, unit):
    assert Duration.parse(text) == Duration(amount, unit)


@pytest.mark.parametrize("text", ["", "-5", "3 fortnights", "1e999999", "0.5", "nan", True, None, "1,000", "10m", 0])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(ConfigError, match="duration"):
        Duration.parse(text)


UNITS = {"steps": 1, "epoch": 1, "%": 1, "tokens": 1, "s": 1, "min": 60, "hours": 3600, "d": 86400}


def test_any_spelling_of_a_duration_has_its_decimal_value_and_prints_as_itself():
    draw = random.Random(0)
    for _ in range(1000):
        unit = draw.choice(list(UNITS))
        amount = Decimal(draw.randint(1, 10**6)).scaleb(draw.randint(0 if unit == "steps" else -6, 6))
        number = draw.choice([f"{amount:f}", f"{amount:e}", f"{amount:,f}".replace(",", "_")])
        found = Duration.parse(draw.choice([str.upper, str.title, str])(f" {number}{' ' * draw.randrange(3)}{unit}"))
        assert found.amount == amount * UNITS[unit]
        assert Duration.parse(str(found)) == found


def test_any_text_is_a_positive_duration_or_is_refused_by_name():
    draw = random.Random(0)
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
