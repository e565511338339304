"""Prompts and responses as tokens, with labels on the responses only."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from framework.core.errors import ConfigError, require, require_count
from framework.core.tasks import IGNORE_INDEX

from .pairs import Pair, held_out, read_pairs
from .pretrained import load_tokenizer

log = logging.getLogger("framework.finetune")


@dataclass
class Examples:
    """A dataset of `input_ids` and `labels`, for `framework.CausalLM`."""

    tokens: list[Tensor]  # as int32, which halves their memory
    response_starts: list[int]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        input_ids = self.tokens[index].long()
        labels = input_ids.clone()
        labels[: self.response_starts[index]] = IGNORE_INDEX
        return {"input_ids": input_ids, "labels": labels}

    def data_sizes(self, indices: Sequence[int]) -> list[int]:
        """Return the lengths of these examples, by which `data.balance` gives each rank a like amount of work."""
        return [len(self.tokens[index]) for index in indices]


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
    """Read and tokenize the training or the validation examples. Returns None if there are none.

    Args:
        split: Which of the two to return.
        tokenizer: The name on the hub, or the folder, of the model whose tokenizer to use.
        path: A JSON Lines file with an example on each line.
        val_path: A second file to validate on. If it is given, all of `path` is for training.
        val_fraction: The share of the prompts in `path` to validate on, unless there is a `val_path`.
        fields: The files' own names for `prompt`, `response` and `system`.
        max_length: The most tokens in an example.
        too_long: What to do with a longer example.
    """
    require_count("data.max_length", max_length, 2)
    file = Path(val_path if val_path and split == "val" else path).expanduser()
    pairs = read_pairs(file, fields)
    if not val_path:
        val_prompts = held_out(pairs, val_fraction)
        pairs = [pair for pair in pairs if (pair.prompt in val_prompts) == (split == "val")]
    if not pairs:
        return None
    encoder = load_tokenizer(tokenizer)
    examples = Examples([], [])
    overlong = []
    for pair in pairs:
        tokens, start = encode(pair, encoder)
        if len(tokens) > max_length:
            overlong.append(f"{pair.where}, has {len(tokens):,}")
            if too_long != "truncate":
                continue
            require(
                start < max_length,
                f"{pair.where}: the prompt alone has {start:,} tokens, so data.max_length={max_length} would cut "
                "off all of the response. Raise it, or set data.too_long=skip.",
            )
        examples.tokens.append(torch.tensor(tokens[:max_length], dtype=torch.int32))
        examples.response_starts.append(start)
    if overlong:
        fact = (
            f"{len(overlong):,} of the {len(pairs):,} {split} examples exceed data.max_length={max_length} tokens "
            f"({'; '.join(overlong[:3])})"
        )
        require(too_long != "refuse", f"{fact}. Raise it, or set data.too_long to truncate or skip.")
        require(examples.tokens, f"{fact}. Raise it.")
        log.warning("%s, and are %s.", fact, "left out" if too_long == "skip" else "cut short")
    return examples


def encode(pair: Pair, tokenizer: Any) -> tuple[list[int], int]:
    """Return the tokens of a whole exchange, and the index of the first that the model is to learn."""
    templated = bool(tokenizer.chat_template)
    texts = _as_chat(pair, tokenizer) if templated else _as_plain_text(pair)
    asked, answered = tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
    if not templated and tokenizer.eos_token_id not in (None, answered[-1]):
        answered.append(tokenizer.eos_token_id)
    # This can be less than len(asked), because one token may span the end of the prompt and the start of the response.
    start = _common_length(asked, answered)
    require(start < len(answered), f"{pair.where}: the tokenizer leaves nothing of the response.")
    return answered, start


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the beginning that the two share."""
    return next((index for index, (one, other) in enumerate(zip(first, second)) if one != other), len(first))


def _as_plain_text(pair: Pair) -> list[str]:
    """Return the text without the response and with it, for a model that has no chat template."""
    asked = f"{pair.system}\n{pair.prompt}\n" if pair.system else f"{pair.prompt}\n"
    return [asked, asked + pair.response]


def _as_chat(pair: Pair, tokenizer: Any) -> list[str]:
    """Return the text without the response and with it, as the model's chat template writes them."""
    from jinja2 import TemplateError

    turns = {"system": pair.system, "user": pair.prompt, "assistant": pair.response}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    try:
        asked = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
        answered = tokenizer.apply_chat_template(messages, tokenize=False)
    except TemplateError as error:
        raise ConfigError(f"{pair.where}: the model's chat template refuses it: {error}") from error
    require(
        pair.prompt.strip() in asked[: _common_length(asked, answered)],
        f"{pair.where}: the chat template writes the prompt differently once it is answered, so the response "
        "cannot be told from it.",
    )
    return [asked, answered]
