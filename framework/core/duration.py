"""Lengths of training, such as `2000`, `1.5epochs` or `30min`, in exact arithmetic."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction

from framework.core.errors import ConfigError

WORK = ("steps", "epochs", "%", "tokens")  # the units that do not depend on the speed of the machine
ANY = (*WORK, "seconds")

# The limits on digits keep a text such as 1e999999999 from filling the memory as a Fraction.
_SYNTAX = re.compile(r"(?P<number>(\d{1,30}(\.\d{0,30})?|\.\d{1,30})(e[+-]?\d{1,2})?)\s*(?P<unit>[a-z%]*)", re.ASCII)
_UNIT_AND_FACTOR = {
    **dict.fromkeys(["", "step", "steps"], ("steps", 1)),
    **dict.fromkeys(["epoch", "epochs"], ("epochs", 1)),
    "%": ("%", 1),
    **dict.fromkeys(["token", "tokens"], ("tokens", 1)),
    **dict.fromkeys(["s", "sec", "second", "seconds"], ("seconds", 1)),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], ("seconds", 60)),
    **dict.fromkeys(["h", "hour", "hours"], ("seconds", 3600)),
    **dict.fromkeys(["d", "day", "days"], ("seconds", 86400)),
}


@dataclass(frozen=True)
class Duration:
    """An amount of one of the units in `ANY`."""

    amount: Fraction
    unit: str

    @classmethod
    def parse(
        cls, value: Length, key: str = "duration", units: tuple[str, ...] = ANY, *, zero: bool = False
    ) -> Duration:
        """Read the value of a setting, and refuse one that the setting cannot take.

        Args:
            value: For example `2000` (steps), `1.5epochs`, `5%`, `2e9tokens` or `30min`.
            key: The setting's name, for the error message.
            units: The units that the setting takes.
            zero: Whether the amount may be 0.
        """
        duration = value if isinstance(value, Duration) else _read(value, key)
        if duration.unit not in units:
            given = "clock time" if duration.unit == "seconds" else duration.unit
            allowed = ", ".join("clock time (30min)" if unit == "seconds" else unit for unit in units)
            raise ConfigError(f"{key}={value} cannot be in {given}. It takes {allowed}.")
        if duration.unit == "steps" and duration.amount.denominator != 1:
            raise ConfigError(f"{key}={value} is not a whole number of steps. For a share, write 5%.")
        if duration.amount == 0 and not zero:
            raise ConfigError(f"{key} must be more than 0.")
        return duration

    def __str__(self) -> str:
        amount = self.amount.numerator if self.amount.denominator == 1 else float(self.amount)
        if self.unit == "%":
            return f"{amount}%"
        unit = self.unit.removesuffix("s") if amount == 1 else self.unit
        return f"{amount} {unit}"


Length = Duration | str | int | float  # anything that `Duration.parse` reads


def _read(value: object, key: str) -> Duration:
    words = str(value).lower().replace("_", "").split()
    match = _SYNTAX.fullmatch(" ".join(words))
    if not match or match["unit"] not in _UNIT_AND_FACTOR:
        raise ConfigError(f"{key}={value} is not a duration. Write 2000 (steps), 1.5epochs, 5%, 2e9tokens or 30min.")
    unit, factor = _UNIT_AND_FACTOR[match["unit"]]
    return Duration(Fraction(match["number"]) * factor, unit)
