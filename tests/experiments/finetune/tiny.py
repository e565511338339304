"""A tiny random Llama with a tokenizer of its own, and a file to tune it on."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
PAIRS = [{"prompt": f"Count to {n}.", "response": " ".join(map(str, range(1, n + 1)))} for n in range(1, 13)]


def tokenizer(template=TEMPLATE, merges=()):
    """A token for each byte, and one for each merge."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def llama(seed=0, tied=True):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=258, tie_word_embeddings=tied, initializer_range=0.2, bos_token_id=0, eos_token_id=1, **sizes
    )
    return LlamaForCausalLM(config)


def save_base(folder):
    """In bf16, as published models are."""
    llama().bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_pairs(path="pairs.jsonl", pairs=PAIRS):
    Path(path).write_text("".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in pairs), encoding="utf-8")
    return path


def library_loss(model, tokenizer, pairs):
    """What transformers computes with `labels=`, on a batch that it pads and masks."""
    asked = [[{"role": "user", "content": pair["prompt"]}] for pair in pairs]
    answered = [[*turns, {"role": "assistant", "content": pair["response"]}] for turns, pair in zip(asked, pairs)]
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer.apply_chat_template(answered, padding=True, return_tensors="pt", return_dict=True)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, turns in zip(labels, asked):
        row[: len(tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False))] = -100
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss
