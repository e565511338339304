"""Tiny models and datasets, and the plain PyTorch loop that the framework is compared with."""

import json
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from framework import Data, Loss, Pad, Runner, Supervised
from framework.optim import FP64

VOCABULARY = 11


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.hidden = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.embedding(tokens)).tanh()))


def sequences(count, seed=0, longest=12):
    """Examples with very uneven numbers of labelled tokens."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (count,), generator=generator).tolist()
    draw = partial(torch.randint, VOCABULARY, generator=generator)
    return [{"tokens": draw((length,)), "labels": draw((length,))} for length in lengths]


def tag(model, batch):
    logits, labels = model(batch["tokens"]), batch["labels"]
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return Loss(total, (labels != -100).sum())


def plain_loop(make_model, examples, batch_size, steps, optimizer=None, max_norm=1.0, multiplier=None):
    """Full batches in index order, in float64, one example at a time. Gives the model and each step's row."""
    torch.manual_seed(0)
    model = make_model().double()
    optimizer = (optimizer or partial(torch.optim.AdamW, lr=0.01))(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, multiplier or (lambda step: 1))
    batches = [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]
    rows = []
    for step in range(steps):
        batch = batches[step % len(batches)]
        logits = torch.cat([model(example["tokens"][None])[0] for example in batch])
        loss = F.cross_entropy(logits, torch.cat([example["labels"] for example in batch]))
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        rows.append({"train/loss": loss.item(), "grad_norm": norm.item(), "lr": optimizer.param_groups[0]["lr"]})
        optimizer.step()
        scheduler.step()
    return model, rows


def tagging(examples, batch_size, steps, directory="run", *, model=Tagger, task=tag, data=None, **settings):
    """The framework's side of `plain_loop`."""
    defaults = {"optimizer": partial(torch.optim.AdamW, lr=0.01), "precision": FP64(), "log_every": 1}
    batches = Data(examples, **{"collate": Pad(), "batch_size": batch_size, "shuffle": False, **(data or {})})
    options = {"trackers": [], "device": "cpu", **defaults, **settings}
    return Runner(model, task, batches, duration=steps, directory=directory, **options)


def points(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long() + (inputs[:, 1] > 0).long())


class Augmented:
    """Draws from all three global generators."""

    def __init__(self, count):
        self.base = points(count)

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        inputs, target = self.base[index]
        return inputs + 0.1 * (torch.randn(4) + np.random.rand() + random.random()), target


def network(dropout=0.2, batch_norm=False):
    norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


def classifying(directory="run", *, model=network, task=None, data=None, **settings):
    """A small job with dropout."""
    batches = Data(**{"train": points(30), "val": points(9, 1), "batch_size": 8, **(data or {})})
    options = {"duration": 12, "optimizer": partial(torch.optim.AdamW, lr=0.01), "trackers": [], **settings}
    task = task or Supervised(nn.CrossEntropyLoss())
    return Runner(model, task, batches, directory=directory, **{"device": "cpu", **options})


def regression(directory, *callbacks, **settings):
    """Noisy least squares, whose loss settles at 1. Unclipped SGD gives one bad batch full effect."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, 16, generator=generator)
    targets = inputs.sum(1, keepdim=True) / 4 + torch.randn(4096, 1, generator=generator)
    data = {
        "train": TensorDataset(inputs, targets),
        "val": TensorDataset(inputs[:512], targets[:512]),
        "batch_size": 64,
    }
    options = {"optimizer": partial(torch.optim.SGD, lr=0.05), "clipping": None, "duration": 60, "evaluate_every": None}
    options |= {"model": partial(nn.Linear, 16, 1), "task": Supervised(nn.MSELoss()), "callbacks": callbacks}
    return classifying(directory, data=data | settings.pop("data", {}), **options | settings)


def weights(directory="run"):
    return load_file(Path(directory, "weights", "model.safetensors"))


def rows(directory="run", having=None):
    found = [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]
    return [row for row in found if having is None or having in row]


def result(directory="run"):
    return json.loads(Path(directory, "result.json").read_text())


def saved_steps(directory="run"):
    return sorted(int(path.name[5:]) for path in Path(directory, "checkpoints").glob("step-*"))


def assert_weights(directory, expected, tolerance=0.0):
    """`expected` is a model or another run. With no tolerance, every bit must agree."""
    expected = expected.state_dict() if isinstance(expected, nn.Module) else weights(expected)
    torch.testing.assert_close(weights(directory), dict(expected), rtol=0, atol=tolerance)


class InterruptAt:
    """A callback that sends its own process a real signal at these steps, on the ranks that have examples."""

    def __init__(self, *steps):
        self.steps = steps

    def on_batch_ready(self, event):
        if event.step in self.steps:
            signal.raise_signal(signal.SIGTERM)


def run_in_pieces(make, *steps):
    """`make(callbacks=...)` gives a Runner. It is interrupted at each step, and then finished."""
    for step in steps:
        outcome = make(callbacks=[InterruptAt(step)]).run()
        assert (outcome.status, outcome.step) == ("interrupted", step)
    return make().run()
