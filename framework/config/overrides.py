"""Command-line overrides, in Hydra's grammar."""

import re
from functools import lru_cache
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from framework.core.errors import ConfigError
from framework.core.paths import CONF

_PATHS = ("resume", "source", "hydra.run.dir", "hydra.sweep.dir")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@lru_cache(maxsize=4096)
def parse(line: str) -> Override:
    """Text that the grammar takes only in quotes, such as a path with accents, may also come without."""
    key, equals, value = line.partition("=")
    group = key.lstrip("+")
    if group == "experiment" or ((CONF / group).is_dir() and group.partition("/")[0] not in ("", "hydra")):
        key = group  # these groups are always in the defaults list, so a + would add them twice
    if group == "experiment":  # as the shell completes it
        value = re.sub(r"(?:\./)?experiments/|/(?:config\.yaml)?(?=,|$)", "", value)
    attempts = [f"{key}{equals}{value}"]
    if value and value[0] not in "[{'\"":
        attempts.append(f"{key}={','.join(map(quoted, value.split(',')))}")
        if group in _PATHS and "$" not in value and ("," not in value or Path(value).exists()):
            attempts = [f"{key}={quoted(value)}"] if value != "null" else attempts
    errors = []
    for attempt in attempts:
        try:
            return _parser().parse_overrides([attempt])[0]
        except HydraException as error:
            errors.append(str(error).splitlines()[0])
            if errors[0].startswith("Error parsing override") or "while evaluating" in str(error):
                errors[0] = " ".join(str(error).splitlines()[:2])
                break
    cause = errors[0] if equals else "it has no =. Put no spaces around = or after a comma."
    raise ConfigError(f"{line} is not an override of the form key=value: {cause}")


@lru_cache(maxsize=1)
def _parser() -> OverridesParser:
    return OverridesParser.create()


def value_of(overrides: list[Override], key: str) -> object:
    """What the last override that sets `key` to one value gives it."""
    values = (each.value() for each in reversed(overrides) if each.key_or_group == key and not each.is_sweep_override())
    return next(values, None)
