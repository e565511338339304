"""Command-line overrides, in Hydra's grammar and in the looser forms that people type."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from framework.config import CONF
from framework.core.errors import ConfigError

_PARSER = OverridesParser.create()
_PATH_KEYS = ("resume", "source", "hydra.run.dir", "hydra.sweep.dir")


@lru_cache(maxsize=4096)
def parse(line: str) -> Override:
    """Parse one override. Text that Hydra's grammar takes only in quotes, such as `café`, may also come without."""
    causes = []
    for spelling in _spellings(line):
        try:
            return _PARSER.parse_overrides([spelling])[0]
        except HydraException as error:
            message = str(error).splitlines()
            if message[0].startswith("Error parsing override") or "while evaluating" in str(error):
                # The grammar took it, but a function such as range() failed. Quotes would only hide that.
                causes.append(" ".join(message[:2]))
                break
            causes.append(message[0])
    cause = causes[0] if "=" in line else "it has no =. Put no spaces around = or after a comma."
    raise ConfigError(f"{line} is not an override of the form key=value: {cause}")


def value_of(overrides: Sequence[Override], key: str) -> object:
    """The value from the last override that sets `key` and does not sweep it, or None."""
    for override in reversed(overrides):
        if override.key_or_group == key and not override.is_sweep_override():
            return override.value()
    return None


def quoted(text: str) -> str:
    """The text as a value that Hydra's grammar takes literally."""
    return QuotedString(text, Quote.single).with_quotes()


def _spellings(line: str) -> list[str]:
    """The ways to write an override in Hydra's grammar, in the order to try them."""
    key, equals, value = line.partition("=")
    name = key.lstrip("+")
    if name == "experiment" or ((CONF / name).is_dir() and name.partition("/")[0] not in ("", "hydra")):
        key = name  # These groups are always in the defaults list, so a + would add them twice.
    if name == "experiment":  # The shell completes it to a path.
        value = re.sub(r"(?:\./)?experiments/|/(?:config\.yaml)?(?=,|$)", "", value)
    as_typed = f"{key}{equals}{value}"
    if not value or value[0] in "[{'\"":
        return [as_typed]
    is_one_path = name in _PATH_KEYS and "$" not in value and ("," not in value or Path(value).exists())
    if is_one_path and value != "null":
        return [f"{key}={quoted(value)}"]
    return [as_typed, f"{key}={','.join(map(quoted, value.split(',')))}"]
