"""Time for a step, in every trainer."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from tests.benchmarks import models, trainers
from tests.benchmarks.harness import compare, isolated
from tests.benchmarks.trainers import Job

MLP = Job(models.mlp, models.points, batch=64, steps=1200)
GPT = Job(models.GPT, models.walks, batch=12, steps=60)


def race(title, job, options, extra=(), peers=("plain", "accelerate", "lightning"), **rules):
    job = replace(job, device=options.device)
    contenders = {"framework": trainers.framework, **dict(extra)}
    for name in peers:
        contenders[name] = partial(getattr(trainers, name), tuned=False)
        contenders[f"{name}, tuned"] = partial(getattr(trainers, name), tuned=True)
    isolate = {name: partial(isolated, partial(train, job), job.ranks) for name, train in contenders.items()}
    return compare(title, isolate, options, **rules)


def mlp(options):
    from framework import Supervised

    extra = {
        "framework, with Supervised": partial(trainers.framework, loss=Supervised(nn.CrossEntropyLoss())),
        "forward and backward alone": trainers.bare,
    }
    race("MLP step: 64-128-128-10, batch 64", MLP, options, extra)


def gpt(options):
    extra = {
        "framework, compile=true": partial(trainers.framework, compile=True),
        "forward and backward alone": trainers.bare,
    }
    race("GPT step: 4 layers, width 128, context 64, batch 12", GPT, options, extra)


def ranks(options):
    two = {"ranks": 2, "accumulation": 4}
    race("MLP step, 2 ranks, accumulation 4, batch 64", replace(MLP, steps=400, **two), options)
    race("GPT step, 2 ranks, accumulation 4, batch 16", replace(GPT, batch=16, steps=40, **two), options)


def statistics(options):
    from framework.callbacks import Statistics

    extra = {"framework, callbacks=[statistics]": lambda job: trainers.framework(job, callbacks=[Statistics()])}
    race("GPT step, with statistics every 100 steps", replace(GPT, steps=223), options, extra, peers=())


def datasets(options):
    for workers in (0, 2):
        job = replace(MLP, data=models.Noisy, steps=400, workers=workers)
        race(f"MLP step, a Python dataset with augmentation, {workers} workers", job, options, rounds=3)


def shapes(options):
    extra = {"forward and backward alone": trainers.bare}
    job = Job(models.convolutional, models.images, batch=32, steps=60)
    race("Convolutional step: 3 layers with BatchNorm, 32×32, batch 32", job, options, extra, rounds=3)
    job = Job(models.Deep, models.points, batch=64, steps=30)
    race("Step of a model with 1,000 small tensors", job, options, extra, rounds=3)


def fsdp(options):
    from framework.parallel import FSDP

    job = replace(GPT, model=partial(models.GPT, width=256), ranks=2, steps=25)
    contenders = {
        "framework": partial(trainers.framework, parallel=FSDP()),
        "plain FSDP2": partial(trainers.plain, tuned=False, sharded=True),
        "plain FSDP2, tuned": partial(trainers.plain, tuned=True, sharded=True),
    }
    race("FSDP step: the GPT at width 256, 2 ranks", job, options, contenders, peers=(), rounds=3)


def trackers(options):
    from framework.trackers import CSV, TensorBoard, Wandb

    private = {"x_disable_stats": True, "x_disable_meta": True}

    def with_writer(job):
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter("events") as writer:
            return trainers.plain(
                job, True, log=lambda step, row: [writer.add_scalar(*each, step) for each in row.items()]
            )

    def with_wandb(job):
        import wandb

        with wandb.init(mode="offline", settings=wandb.Settings(**private)) as run:
            return trainers.plain(job, True, log=lambda step, row: run.log(row, step))

    extra = {
        "framework": partial(trainers.framework, trackers=[]),
        "framework, csv": partial(trainers.framework, trackers=[CSV()]),
        "framework, tensorboard": partial(trainers.framework, trackers=[TensorBoard()]),
        "framework, wandb offline": partial(trainers.framework, trackers=[Wandb(mode="offline", settings=private)]),
        "plain, tuned, SummaryWriter": with_writer,
        "plain, tuned, wandb offline": with_wandb,
        "lightning, tuned, TensorBoard": partial(trainers.lightning, tuned=True),
    }
    race("MLP step, logging every step", replace(MLP, log_every=1, steps=600), options, extra, peers=(), rounds=3)


def large(options):
    """On a GPU only."""
    if options.device != "cuda":
        return
    context, width, layers, batch = 1024, 768, 12, 16
    model = partial(models.GPT, 50304, context, width, layers, 12)
    job = Job(model, partial(models.walks, 1024, context), batch, steps=40, bf16=True)
    extra = {
        "framework, compile=true": partial(trainers.framework, compile=True),
        "forward and backward alone": trainers.bare,
    }
    medians = race("GPT step: 124 M parameters, bf16, context 1,024, batch 16", job, options, extra, rounds=3)
    count = isolated(lambda: sum(parameter.numel() for parameter in model().parameters()))
    peak = options.peak_tflops * 1e12 if options.peak_tflops else isolated(_best_matrix_product)
    print(
        f"  utilisation is of {peak / 1e12:.0f} TFLOP/s"
        + ", the rate of a large matrix product" * (not options.peak_tflops)
    )
    for name, seconds in medians.items():
        tokens = batch * context / seconds
        print(
            f"  {name:<40}{tokens:12,.0f} tokens/s  {tokens * (6 * count + 12 * layers * width * context) / peak:.1%}"
        )


def _best_matrix_product(size=8192, repeats=50):
    matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    matrix @ matrix
    began = trainers.now()
    for _ in range(repeats):
        matrix @ matrix
    return 2 * size**3 * repeats / (trainers.now() - began)
