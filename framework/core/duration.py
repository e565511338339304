"""Lengths of training, in exact arithmetic."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction

from framework.core.errors import ConfigError

_FORM = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(e[+-]?\d{1,2})?\s*([a-z%]*)", re.ASCII)
_UNITS = {
    name: (unit, factor)
    for unit, factor, names in [
        ("steps", 1, ["", "step", "steps"]),
        ("epochs", 1, ["epoch", "epochs"]),
        ("%", 1, ["%"]),
        ("tokens", 1, ["token", "tokens"]),
        ("seconds", 1, ["s", "sec", "second", "seconds"]),
        ("seconds", 60, ["min", "mins", "minute", "minutes"]),
        ("seconds", 3600, ["h", "hour", "hours"]),
        ("seconds", 86400, ["d", "day", "days"]),
    ]
    for name in names
}

WORK = ("steps", "epochs", "%", "tokens")
ANY = (*WORK, "seconds")


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    unit: str

    @classmethod
    def parse(
        cls, value: Length, key: str = "duration", units: tuple[str, ...] = ANY, *, zero: bool = False
    ) -> Duration:
        """Read `2000`, `1.5epochs`, `5%`, `2e9tokens` or `30min`, for a setting that takes `units`."""
        found = value if isinstance(value, Duration) else cls._read(value, key)
        if found.unit not in units:
            what = "clock time" if found.unit == "seconds" else found.unit
            allowed = ", ".join("clock time (30min)" if unit == "seconds" else unit for unit in units)
            raise ConfigError(f"{key}={value} cannot be in {what}. It takes {allowed}.")
        if found.unit == "steps" and found.amount.denominator != 1:
            raise ConfigError(f"{key}={value} is not a whole number of steps. For a share, write 5%.")
        if found.amount == 0 and not zero:
            raise ConfigError(f"{key} must be more than 0.")
        return found

    @classmethod
    def _read(cls, value: object, key: str) -> Duration:
        form = _FORM.fullmatch(" ".join(str(value).lower().replace("_", "").split()))
        if not form or form[3] not in _UNITS:
            raise ConfigError(
                f"{key}={value} is not a duration. Write 2000 (steps), 1.5epochs, 5%, 2e9tokens or 30min."
            )
        unit, factor = _UNITS[form[3]]
        return cls(Fraction(form[1] + (form[2] or "")) * factor, unit)

    def __str__(self) -> str:
        amount = self.amount.numerator if self.amount.denominator == 1 else float(self.amount)
        return f"{amount}{'' if self.unit == '%' else ' '}{self.unit.removesuffix('s' * (amount == 1))}"


Length = Duration | str | int | float
