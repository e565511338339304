"""`data.balance` on long-tailed lengths, with a model whose work follows the tokens in a packed batch."""

from functools import partial

import numpy as np
import torch
from torch import nn

from framework import Data, Loss, Runner
from tests.benchmarks import trainers
from tests.benchmarks.harness import compare, isolated

BATCH, STEPS = 32, 80


class Documents:
    def __init__(self):
        self.lengths = np.random.default_rng(0).lognormal(4.5, 1.0, BATCH * STEPS).astype(int) + 2

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.arange(index, index + self.lengths[index]) % 256

    def data_sizes(self, indices):
        return self.lengths[indices]


def balance(options):
    def train(balanced):
        from torch.distributed import all_gather_object

        sizes = []

        def loss(model, tokens):
            sizes.append(len(tokens))
            return Loss(nn.functional.cross_entropy(model(tokens), (tokens + 1) % 256, reduction="sum"), len(tokens))

        def model():
            return nn.Sequential(nn.Embedding(256, 128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 256))

        torch.distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
        clock = trainers.Clock(trainers.Job(model, Documents, BATCH, STEPS), loss)
        data = Data(Documents(), collate=torch.cat, batch_size=BATCH, balance=balanced)
        result = Runner(
            model, clock, data, duration=STEPS, log_every=STEPS, directory="run", device=options.device
        ).run()
        all_gather_object(by_rank := [None, None], sizes)
        sample, tokens = clock.sample(), np.array(by_rank)
        sample.loss = result.metrics["train/loss"]
        sample.note = f"the busier rank has {tokens.max(0).sum() / tokens.mean(0).sum() - 1:.1%} more than the mean"
        return sample

    contenders = {
        f"data.balance={str(each).lower()}": partial(isolated, partial(train, each), 2) for each in (True, False)
    }
    compare(f"A step on 2 ranks: {BATCH} documents of log-normal length", contenders, options, tolerance=1e-3, rounds=3)
