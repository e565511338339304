"""What each piece of code that exists only for speed gains. One that gains under 3% everywhere should be deleted."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from tests.benchmarks import models, trainers
from tests.benchmarks.harness import compare, isolated
from tests.benchmarks.steps import GPT, MLP
from tests.benchmarks.trainers import Job


def plain_backward(scalars, gradients, *options):
    torch.autograd.backward(scalars, gradients)


def plain_norms(self, tensors):
    return torch._foreach_norm(tensors)


WITHOUT = {
    "direct backward": partial(patch, "framework.engine.train_step.run_backward", plain_backward),
    "CPU norm": partial(patch, "framework.optim.gradients._CpuNorms.__call__", plain_norms),
    "all-to-all sum": partial(patch, "framework.distributed.world._DIRECT_SUM_BYTES", 0),
    "polite threads": partial(patch, "framework.distributed.world._polite_threads", nullcontext),
    "allocator settings": partial(patch.dict, os.environ, FRAMEWORK_TUNE_ALLOCATOR="0"),
}
JOBS = {
    "MLP": (MLP, ["direct backward", "CPU norm"]),
    "MLP, 2 ranks, accumulation 4": (
        replace(MLP, steps=400, ranks=2, accumulation=4),
        ["polite threads", "all-to-all sum"],
    ),
    "MLP, 4 ranks": (replace(MLP, steps=300, ranks=4), ["all-to-all sum"]),
    "GPT": (replace(GPT, steps=40), ["allocator settings"]),
    "Convolutional net": (Job(models.convolutional, models.images, batch=32, steps=60), ["allocator settings"]),
}


def train(job, switch):
    with switch():
        return trainers.framework(job)


def shortcuts(options):
    import framework.runner  # noqa: F401  # so that no forked contender has to import it

    for title, (job, names) in JOBS.items():
        switches = {"framework": nullcontext} | {f"without the {name}": WITHOUT[name] for name in names}
        contenders = {name: partial(isolated, partial(train, job, each), job.ranks) for name, each in switches.items()}
        compare(f"{title}: a step", contenders, options)
