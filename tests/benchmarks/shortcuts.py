"""What each piece of code that exists only for speed gains. One that gains under 3% everywhere should be deleted."""

import itertools
import os
import statistics
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from tests.benchmarks import models, trainers
from tests.benchmarks.harness import compare, isolated, now
from tests.benchmarks.steps import GPT, MLP
from tests.benchmarks.trainers import Job


def plain_backward(scalars, gradients, *options):
    torch.autograd.backward(scalars, gradients)


def plain_norms(self, tensors):
    return torch._foreach_norm(tensors)


# These can be switched in the middle of a run.
BACKWARD = partial(patch, "framework.engine.train_step.run_backward", plain_backward)
NORM = partial(patch, "framework.optim.gradients._CpuNorms.__call__", plain_norms)
SUM = partial(patch, "framework.distributed.world._DIRECT_SUM_BYTES", 0)
# These act as a run starts.
THREADS = partial(patch, "framework.distributed.world._polite_threads", nullcontext)
ALLOCATOR = partial(patch.dict, os.environ, FRAMEWORK_TUNE_ALLOCATOR="0")

TWO_RANKS = replace(MLP, steps=400, ranks=2, accumulation=4)
CONVOLUTIONAL = Job(models.convolutional, models.images, batch=32, steps=60)
BLOCK = 10  # steps


def alternating(job, without):
    """How much longer a block of steps takes without a shortcut than the block before it took with it."""
    calls, marks, switched_off = itertools.count(), [], ExitStack()

    def loss(model, batch):
        if next(calls) % (BLOCK * job.accumulation) == 0:
            switched_off.close()
            if len(marks) % 2:
                switched_off.enter_context(without())
            marks.append(now())
        return models.mean_loss(model, batch)

    trainers.framework(job, loss)
    blocks = [after - before for before, after in itertools.pairwise(marks)]
    return statistics.median(off / on for on, off in zip(blocks[::2], blocks[1::2]))


def train(job, switch):
    with switch():
        return trainers.framework(job)


def shortcuts(options):
    print("\nA step without each shortcut, over one with it, in alternating blocks of one run")
    for title, job, without in [
        ("Direct backward call, MLP", replace(MLP, steps=10_000), BACKWARD),
        ("Direct backward call, MLP on 2 ranks", replace(TWO_RANKS, steps=4000), BACKWARD),
        ("CPU norm, MLP", replace(MLP, steps=10_000), NORM),
        ("CPU norm, 1,000 small tensors", Job(models.Deep, models.points, batch=64, steps=400), NORM),
        ("All-to-all sum, MLP on 4 ranks", replace(MLP, steps=4000, ranks=4), SUM),
    ]:
        print(f"  {title:<40}{isolated(partial(alternating, job, without), job.ranks):6.3f}×", flush=True)
    for title, job, without in [
        ("Thread scheduling, MLP on 2 ranks", TWO_RANKS, THREADS),
        ("Allocator settings, GPT", replace(GPT, steps=40), ALLOCATOR),
        ("Allocator settings, convolutional net", CONVOLUTIONAL, ALLOCATOR),
    ]:
        switches = {"with": nullcontext, "without": without}
        contenders = {name: partial(isolated, partial(train, job, each), job.ranks) for name, each in switches.items()}
        compare(title, contenders, options)
