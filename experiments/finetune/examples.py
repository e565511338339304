"""Prompts and responses as tokens, with labels on the responses only."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from framework.core.errors import ConfigError, require, require_count
from framework.core.tasks import IGNORED

from .pairs import Pair, held_out, read_pairs
from .pretrained import load_tokenizer

log = logging.getLogger("framework.finetune")


@dataclass
class Examples:
    rows: list[tuple[Tensor, int]]  # the tokens, and where the response begins

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tokens, start = self.rows[index]
        labels = tokens.long()
        labels[:start] = IGNORED
        return {"input_ids": tokens.long(), "labels": labels}

    def data_sizes(self, indices: Sequence[int]) -> list[int]:
        return [len(self.rows[index][0]) for index in indices]


def load_split(
    split: Literal["train", "val"],
    tokenizer: str,
    path: str,
    val_path: str | None,
    val_fraction: float,
    fields: Mapping[str, str],
    max_length: int,
    too_long: Literal["refuse", "truncate", "skip"],
) -> Examples | None:
    require_count("data.max_length", max_length, 2)
    file = Path(val_path if val_path and split == "val" else path).expanduser()
    pairs = read_pairs(file, fields)
    if not val_path:
        aside = held_out(pairs, val_fraction)
        pairs = [pair for pair in pairs if (pair.prompt in aside) == (split == "val")]
    if not pairs:
        return None
    encoder, rows, over = load_tokenizer(tokenizer), [], []
    for pair in pairs:
        tokens, start = encode(pair, encoder)
        if len(tokens) > max_length:
            over.append(f"{pair.where}, has {len(tokens):,}")
            if too_long != "truncate":
                continue
            require(
                start < max_length,
                f"{pair.where}: the prompt alone has {start:,} tokens, so data.max_length={max_length} would cut "
                "off all of the response. Raise it, or set data.too_long=skip.",
            )
        rows.append((torch.tensor(tokens[:max_length], dtype=torch.int32), start))
    if over:
        fact = (
            f"{len(over):,} of the {len(pairs):,} {split} examples exceed data.max_length={max_length} tokens "
            f"({'; '.join(over[:3])})"
        )
        require(too_long != "refuse", f"{fact}. Raise it, or set data.too_long to truncate or skip.")
        require(rows, f"{fact}. Raise it.")
        log.warning("%s, and are %s.", fact, "left out" if too_long == "skip" else "cut short")
    return Examples(rows)


def encode(pair: Pair, tokenizer: Any) -> tuple[list[int], int]:
    """The tokens of a whole exchange, and the place of the first that the model is to learn."""
    templated = bool(tokenizer.chat_template)
    texts = _as_chat(pair, tokenizer) if templated else _as_plain_text(pair)
    asked, answered = tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
    if not templated and tokenizer.eos_token_id not in (None, answered[-1]):
        answered.append(tokenizer.eos_token_id)
    # Not len(asked): one token may span the end of the prompt and the start of the response.
    start = _alike(asked, answered)
    require(start < len(answered), f"{pair.where}: the tokenizer leaves nothing of the response.")
    return answered, start


def _alike(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the beginning that the two share."""
    return next((place for place, (one, other) in enumerate(zip(first, second)) if one != other), len(first))


def _as_plain_text(pair: Pair) -> list[str]:
    asked = f"{pair.system}\n" * bool(pair.system) + f"{pair.prompt}\n"
    return [asked, asked + pair.response]


def _as_chat(pair: Pair, tokenizer: Any) -> list[str]:
    from jinja2 import TemplateError

    turns = {"system": pair.system, "user": pair.prompt, "assistant": pair.response}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    try:
        texts = [
            tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True),
            tokenizer.apply_chat_template(messages, tokenize=False),
        ]
    except TemplateError as error:
        raise ConfigError(f"{pair.where}: the model's chat template refuses it: {error}") from error
    require(
        pair.prompt.strip() in texts[0][: _alike(*texts)],
        f"{pair.where}: the chat template writes the prompt differently once it is answered, so the response "
        "cannot be told from it.",
    )
    return texts
