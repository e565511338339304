"""The campaign's model and data. They use every random generator, so that a lost state shows in the weights."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

from tests.campaign.moments import reach


class Block(nn.Module):
    def __init__(self, batch_norm):
        super().__init__()
        self.norm = nn.BatchNorm1d(5) if batch_norm else nn.LayerNorm(5)
        self.up, self.down, self.dropout = nn.Linear(5, 6), nn.Linear(6, 5), nn.Dropout(0.1)

    def forward(self, x):
        reach("training" if self.training else "evaluation")
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Model(nn.Module):
    def __init__(self, batch_norm: bool = False):
        super().__init__()
        reach("startup")
        self.stem = nn.Linear(4, 5)
        self.blocks = nn.ModuleList(Block(batch_norm) for _ in range(3))
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Indexed:
    def __init__(self, count: int):
        self.inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.rand() + random.random()
        return self.inputs[index] + 0.1 * noise, int((self.inputs[index, :2] > 0).sum())


class Shuffled(IterableDataset):
    """It has no state, so it is replayed to its place."""

    def __init__(self, count: int):
        self.count, self.examples = count, Indexed(count)

    def __iter__(self):
        return map(self.examples.__getitem__, random.sample(range(self.count), self.count))


class Stateful(Shuffled):
    position = 0

    def __iter__(self):
        while self.position < self.count:
            self.position += 1
            yield self.examples[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Divided(Shuffled):
    divides_itself = True

    def __iter__(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        worker, workers = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        return map(self.examples.__getitem__, range(self.count)[rank::ranks][worker::workers])
