"""Reading a JSON Lines file of prompts and responses, and setting some aside for validation."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from framework.core.errors import ConfigError, require, require_choice, suggest
from framework.core.files import read_text


@dataclass(frozen=True)
class Pair:
    """One example as text."""

    where: str  # its file and line, for messages
    prompt: str
    response: str
    system: str | None = None


def read_pairs(path: Path, fields: Mapping[str, str]) -> list[Pair]:
    """Read a file's examples. `fields` gives the file's own names for `prompt`, `response` and `system`."""
    for role in fields:
        require_choice("A key of data.fields", role, ["prompt", "response", "system"])
    lines = read_text(path).split("\n")  # splitlines() would also break at U+2028, which JSON strings may hold.
    pairs = [_parse(line, f"{path}, line {number}", fields) for number, line in enumerate(lines, 1) if line.strip()]
    require(pairs, f"{path} holds no examples.")
    return pairs


def _parse(line: str, where: str, fields: Mapping[str, str]) -> Pair:
    example = json.dumps({fields["prompt"]: "...", fields["response"]: "..."})
    advice = f"Each line must be one object, such as {example}."
    try:
        record = json.loads(line.lstrip("\ufeff"))  # Files that were joined keep their byte-order marks.
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ConfigError(f"{where}, is not JSON ({cause}). {advice}") from error
    require(isinstance(record, dict), f"{where}, is not an object. {advice}")
    texts = {}
    for role, field in fields.items():
        if role == "system" and record.get(field) in (None, ""):
            continue
        if field not in record:
            raise ConfigError(f"{where}, has no {field!r}. Add it, or set data.fields.{role}. {suggest(field, record)}")
        text = record[field]
        require(isinstance(text, str), f"{where}: {field!r} must be text, not {text!r:.40}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(f"{where}: {field!r} holds half a character, {text[error.start]!r}.") from error
        texts[role] = text
    require(texts["response"].strip(), f"{where}: {fields['response']!r} is empty.")
    return Pair(where, **texts)


def held_out(pairs: list[Pair], fraction: float) -> set[str]:
    """Return the prompts to validate on. They depend neither on the seed nor on the order of the lines."""
    require(0 <= fraction < 1, f"data.val_fraction must be at least 0 and below 1, not {fraction!r}.")
    prompts = sorted({pair.prompt for pair in pairs}, key=lambda prompt: hashlib.sha256(prompt.encode()).digest())
    count = max(1, round(fraction * len(prompts))) if fraction else 0
    require(
        count < len(prompts),
        f"data.val_fraction={fraction} leaves nothing to train on. Add prompts, or set it to 0.",
    )
    return set(prompts[:count])
