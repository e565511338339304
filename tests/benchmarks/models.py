"""The models and data that every contender gets. The data is synthetic, but has something to learn."""

import itertools
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


def halting():
    """The MLP, which ends its process once the first step is over."""
    model, calls = mlp(), itertools.count()
    model.register_forward_pre_hook(lambda *_: os._exit(0) if next(calls) else None)
    return model


def points(count=2**15):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 64, generator=generator)
    return TensorDataset(inputs, (inputs[:, :10] + torch.randn(count, 10, generator=generator)).argmax(1))


class Noisy:
    """A dataset as people write one: an example at a time, with augmentation."""

    def __init__(self, count=2**15):
        self.inputs, self.targets = (tensor.numpy() for tensor in points(count).tensors)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return torch.from_numpy(self.inputs[index]) + 0.1 * torch.randn(64), int(self.targets[index])


def convolutional():
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def images(count=4096):
    signal, targets = points(count).tensors
    noise = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return TensorDataset(noise + signal[:, :3, None, None], targets)


class Deep(nn.Module):
    """1,000 small tensors."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 16), nn.Linear(16, 10)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(498))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for layer in self.layers:
            hidden = torch.add(hidden, layer(hidden).tanh(), alpha=0.002)
        return self.last(hidden)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        parts = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.first(x)).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class GPT(nn.Module):
    """GPT-2's architecture and initialisation, without biases."""

    def __init__(self, vocabulary=65, context=64, width=128, layers=4, heads=4):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                into_residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, std=0.02 / (2 * layers) ** (0.5 * into_residual))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def walks(count=4096, context=64):
    """Each token is the one before it plus 1 to 16."""
    tokens = torch.randint(1, 17, (count, context + 1), generator=torch.Generator().manual_seed(0)).cumsum(1) % 65
    return TensorDataset(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


def mean_loss(model, batch):
    inputs, targets = batch
    outputs = model(inputs)
    if outputs.ndim == 2:
        return F.cross_entropy(outputs, targets)
    return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())
