"""Durations are read exactly, however people type them."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

from framework import ConfigError
from framework.core.duration import Duration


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
