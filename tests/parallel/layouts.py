"""A model that every layout can divide, and the layouts by rank count."""

import warnings

import torch
from torch import nn

from framework import NextToken
from framework.optim import ClipNorm
from framework.parallel import FSDP, HSDP, Pipeline, TensorParallel
from tests.jobs import VOCABULARY, sequences, tagging
from tests.processes import on_ranks

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
LAYOUTS = {
    2: {
        "fsdp": FSDP(),
        "fsdp-by-block": FSDP(blocks="blocks.*", activation_checkpointing=True),
        "tensor": TensorParallel(plan=PLAN),
        "gpipe": Pipeline(schedule="gpipe"),
        "1f1b": Pipeline(),
        "interleaved": Pipeline(schedule="interleaved"),
    },
    3: {"fsdp": FSDP(blocks="blocks.*"), "tensor": TensorParallel(plan=PLAN), "1f1b": Pipeline()},
    4: {
        "hsdp": HSDP(blocks="blocks.*"),
        "fsdp-tensor": FSDP(tensor=2, plan=PLAN, blocks="blocks.*"),
        "fsdp-pipeline": FSDP(pipeline=2),
        "ddp-tensor": TensorParallel(tensor=2, plan=PLAN),
        "tensor-pipeline": Pipeline(tensor=2, plan=PLAN),
    },
}
EXAMPLES = sequences(27)  # two batches of 13, then one that is smaller than the rank count


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 18), nn.Linear(18, 7)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Stack(nn.Module):
    """Its odd sizes make shards uneven."""

    def __init__(self, tied=False, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 7)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(4))
        self.head = nn.Linear(7, VOCABULARY)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.temperature


def job(directory, parallel, model=Stack, steps=10, **settings):
    """The framework's side of `plain_loop(model, EXAMPLES, 13, steps, max_norm=0.3)`."""
    options = {"task": NextToken(), "clipping": ClipNorm(0.3), **settings}
    return tagging(EXAMPLES, 13, steps, directory, model=model, parallel=parallel, **options)


def on_layouts(ranks, action, layouts=None):
    """Call `action(name, parallel)` for each layout, with warnings as errors. Lists each rank's results by name."""

    def main():
        warnings.simplefilter("error")
        results = {}
        for name, parallel in (layouts or LAYOUTS[ranks]).items():
            try:
                results[name] = action(name, parallel)
            except Exception as error:
                error.add_note(f"Under {name}")
                raise
        return results

    return on_ranks(ranks, main, timeout=170)
