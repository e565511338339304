import json
from pathlib import Path

import pytest

from framework import ConfigError
from framework.experiments.finetune.examples import encode, load_split
from framework.experiments.finetune.pairs import Pair, read_pairs
from tests.experiments.finetune.tiny import PAIRS, TEMPLATE, tokenizer, write_pairs

FIELDS = {"prompt": "prompt", "response": "response", "system": "system"}
LINES = [json.dumps(pair, ensure_ascii=False) for pair in (PAIRS[0], {"prompt": "é\u2028\x85", "response": "a\r\nb"})]


def split(base, name="train", **settings):
    usual = {"val_path": None, "val_fraction": 0, "fields": FIELDS, "max_length": 99, "too_long": "refuse"}
    return load_split(name, str(base), "pairs.jsonl", **usual | settings)


def learnt(examples):
    """The text that carries loss in each example."""
    decode = tokenizer().decode
    return [decode(example["labels"][example["labels"] != -100]) for example in examples]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n \t\n" + "\n\n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\n" for line in LINES),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text):
    Path("pairs.jsonl").write_bytes(text.encode())
    found = [(pair.prompt, pair.response) for pair in read_pairs(Path("pairs.jsonl"), FIELDS)]
    assert found == [("Count to 1.", "1"), ("é\u2028\x85", "a\r\nb")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "response": "b",}', "is not JSON"),
        ('["a", "b"]', "is not an object"),
        ('{"prompt": "a", "respons": "b"}', r"has no 'response'.*data.fields.response. Did you mean respons\?"),
        ('{"prompt": "a", "response": null}', "must be text, not None"),
        ('{"prompt": "a", "response": " "}', "is empty"),
        ('{"prompt": "\\ud83d", "response": "b"}', "half a character"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, message):
    Path("pairs.jsonl").write_bytes(f"{LINES[1]}\r\n\r\n{line}\r\n".encode())
    with pytest.raises(ConfigError, match=f"pairs.jsonl, line 3.*{message}"):
        read_pairs(Path("pairs.jsonl"), FIELDS)


@pytest.mark.parametrize(
    ("template", "system", "asked"),
    [
        (TEMPLATE, None, "<s>user\nHi</s><s>assistant\n"),
        (TEMPLATE, "Be brief", "<s>system\nBe brief</s><s>user\nHi</s><s>assistant\n"),
        (None, None, "Hi\n"),
        (None, "Be brief", "Be brief\nHi\n"),
    ],
)
def test_the_response_and_its_end_are_learnt_and_nothing_else(template, system, asked):
    words = tokenizer(template)
    tokens, start = encode(Pair("here", "Hi", "Hello", system), words)
    assert (words.decode(tokens[:start]), words.decode(tokens[start:])) == (asked, "Hello</s>")


def test_a_token_that_spans_prompt_and_response_is_learnt():
    words = tokenizer(merges=[("Ċ", "H")])
    tokens, start = encode(Pair("here", "Say it", "Hello"), words)
    assert words.decode(tokens[start:]) == "\nHello</s>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages | length }}" + TEMPLATE, "differently"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(template, message):
    with pytest.raises(ConfigError, match=f"here: .*{message}"):
        encode(Pair("here", "Hi", "Hello"), tokenizer(template))


def test_validation_takes_whole_prompts_whatever_the_order_of_lines(base):
    write_pairs(pairs=PAIRS * 2)
    train, val = (learnt(split(base, name, val_fraction=0.25)) for name in ("train", "val"))
    assert (len(train), len(val)) == (18, 6) and not set(train) & set(val)
    write_pairs(pairs=PAIRS[::-1])
    assert set(learnt(split(base, "val", val_fraction=0.25))) == set(val)
    assert split(base, "val") is None


def test_a_second_file_validates_under_the_files_own_field_names(base):
    write_pairs(pairs=[{"q": "a", "a": "first"}])
    settings = {"fields": {"prompt": "q", "response": "a"}, "val_fraction": 0.5}
    with pytest.raises(ConfigError, match="nothing to train on"):
        split(base, **settings)
    settings["val_path"] = write_pairs("val.jsonl", [{"q": "b", "a": "second"}])
    assert [learnt(split(base, name, **settings)) for name in ("train", "val")] == [["first</s>"], ["second</s>"]]


def test_no_response_is_cut_or_dropped_in_silence(base, caplog):
    write_pairs(pairs=[{"prompt": "a", "response": "b"}, {"prompt": "a", "response": "123456"}])
    assert split(base).data_sizes([1, 0]) == [26, 21]
    with pytest.raises(ConfigError, match=r"1 of the 2 train examples exceed .*line 2, has 26"):
        split(base, max_length=21)
    assert learnt(split(base, max_length=21, too_long="truncate")) == ["b</s>", "12"]
    assert learnt(split(base, max_length=21, too_long="skip")) == ["b</s>"]
    assert "are cut short" in caplog.text and "are left out" in caplog.text
    with pytest.raises(ConfigError, match="line 1: the prompt alone has 19 tokens"):
        split(base, max_length=19, too_long="truncate")
