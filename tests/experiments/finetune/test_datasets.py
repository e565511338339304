"""Hugging Face datasets and classifiers, in the ordinary Runner."""

from functools import partial

import pytest
import torch
from datasets import Dataset
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

from framework import Classifier, Loss, Pad, Sum
from framework.data import FixedAccumulation
from tests.jobs import assert_weights, classifying, rows, run_in_pieces
from tests.processes import on_ranks

COUNT = 22


def table():
    return Dataset.from_dict({"id": list(range(COUNT)), "x": [[n / COUNT, 1.0] for n in range(COUNT)]})


def stream(shards=4):
    return table().to_iterable_dataset(num_shards=shards)


def halve(examples):
    return {"x": [[value / 2 for value in row] for row in examples["x"]]}


KINDS = {
    "indexed": lambda: table().with_format("torch"),
    "indexed, shuffled and mapped": lambda: table().shuffle(seed=1).map(halve, batched=True),
    "streaming": lambda: stream().with_format("torch"),
    "streaming from one shard": lambda: stream(1),
    "streaming and mapped": lambda: stream().map(halve, batched=True, batch_size=3),
    "streaming, shuffled and mapped": lambda: stream().shuffle(seed=1, buffer_size=5).map(halve, batched=True),
}


def regress(model, batch):
    """Also counts how often each example is trained on."""
    ids = batch["id"].tolist()
    total = (model(batch["x"].float())[:, 0] - batch["id"]).square().sum()
    return Loss(total, len(ids), {f"id{n}": Sum(ids.count(n)) for n in range(COUNT)})


@pytest.mark.parametrize(
    ("kind", "ranks", "workers"),
    [
        *((kind, 1, 0) for kind in KINDS),
        *((kind, 2, 2) for kind in list(KINDS)[1::2]),
        ("streaming", 1, 2),
        ("streaming and mapped", 2, 0),
    ],
)
def test_each_example_comes_once_an_epoch_and_interruptions_change_nothing(kind, ranks, workers):
    def job(directory, **settings):
        data = {"train": KINDS[kind](), "val": None, "collate": Pad(), "batch_size": 4, "workers": workers}
        usual = {"duration": "2epochs", "log_every": "1epoch", "evaluate_every": None}
        return classifying(directory, model=partial(nn.Linear, 2, 1), task=regress, data=data, **usual, **settings)

    on_ranks(ranks, lambda: [job("whole").run().status, run_in_pieces(partial(job, "run"), 3, 9).status])
    for directory in ("whole", "run"):
        counts = [[row[f"train/id{n}"] for n in range(COUNT)] for row in rows(directory, "train/loss")]
        assert counts == [[1] * COUNT] * 2
    assert_weights("run", "whole")


def test_a_classifier_trains_and_scores_as_transformers_does():
    def bert():
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        return BertForSequenceClassification(BertConfig(vocab_size=9, num_labels=3, **sizes, **still))

    texts = [[1 + n % 8] * (1 + n % 4) for n in range(7)]
    examples = Dataset.from_dict({"input_ids": texts, "label": [n % 3 for n in range(7)], "text": ["words"] * 7})
    data = {"train": examples, "val": examples, "collate": Pad(mask="attention_mask"), "batch_size": 7}
    sgd = partial(torch.optim.SGD, lr=0.5)
    settings = {"optimizer": sgd, "clipping": None, "accumulation": FixedAccumulation(3), "duration": 3}
    outcome = classifying(model=bert, task=Classifier(), data=data, **settings).run()

    torch.manual_seed(0)
    model, labels = bert(), torch.tensor(examples["label"][:])
    tokens = torch.tensor([text + [0] * (4 - len(text)) for text in texts])
    optimizer = sgd(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(tokens, attention_mask=tokens > 0, labels=labels).loss.backward()
        optimizer.step()
    assert_weights("run", model, 1e-5)
    outputs = model(tokens, attention_mask=tokens > 0, labels=labels)
    assert outcome.metrics["val/loss"] == pytest.approx(outputs.loss.item(), rel=1e-5)
    assert outcome.metrics["val/accuracy"] == pytest.approx((outputs.logits.argmax(1) == labels).float().mean().item())
