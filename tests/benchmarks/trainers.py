"""One job in each trainer: AdamW, clipping at 1, a warm-up and a cosine, shuffling, and a log every 50 steps.

A peer comes as its docs write it, or `tuned`: with a fused optimizer and a batch fetched by one index.
"""

import itertools
import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset, default_collate

from tests.benchmarks.harness import Sample, now, threads
from tests.benchmarks.models import mean_loss

RATE, LOG_EVERY = 1e-3, 50


@dataclass
class Job:
    model: Callable[[], nn.Module]
    data: Callable[[], object]
    batch: int  # over all ranks and microbatches
    steps: int
    device: str = "cpu"
    ranks: int = 1
    accumulation: int = 1
    workers: int = 0
    bf16: bool = False
    seed: int = 0
    log_every: int = LOG_EVERY

    @property
    def micro(self):
        return self.batch // (self.ranks * self.accumulation)

    @property
    def warm_up(self):
        return max(3, self.steps // 10)

    def multiplier(self, step):
        if step < self.warm_up:
            return 0.01 + 0.99 * step / self.warm_up
        return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - self.warm_up) / (self.steps - self.warm_up)))


class Clock:
    """The loss function of every trainer. It times the steps from the end of the warm-up to the last."""

    def __init__(self, job, loss=mean_loss):
        self.job, self.loss, self.calls = job, loss, itertools.count()
        self.marks = dict.fromkeys((job.warm_up * job.accumulation, (job.steps - 1) * job.accumulation))

    def __call__(self, model, batch):
        if (call := next(self.calls)) in self.marks:
            self.marks[call] = now()
        return self.loss(model, batch)

    def sample(self, model=None, dataset=None):
        began, ended = self.marks.values()
        seconds = (ended - began) / (self.job.steps - 1 - self.job.warm_up)
        return Sample(seconds, None if model is None else score(model, dataset, self.job.batch))


@torch.no_grad()
def score(model, dataset, size):
    """The loss on the first examples."""
    device = next(model.parameters()).device
    examples = default_collate([dataset[index] for index in range(min(32 * size, 2048))])
    batches = list(zip(*(part.to(device).split(size) for part in examples)))
    return sum(float(mean_loss(model.eval(), batch)) for batch in batches) / len(batches)


def exported(make, directory="run"):
    model = make()
    model.load_state_dict(load_file(f"{directory}/weights/model.safetensors"))
    return model


def _device(job):
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if job.device == "cuda" else torch.device("cpu")


def _model(job):
    torch.manual_seed(job.seed)
    return job.model()


class _Batched(TensorDataset):
    def __getitems__(self, indices):
        return self[torch.tensor(indices)]


def _loader(job, dataset, tuned, divided=False):
    sampler = DistributedSampler(dataset) if divided and job.ranks > 1 else RandomSampler(dataset)
    options = {"num_workers": job.workers, "persistent_workers": tuned and job.workers > 0}
    options["pin_memory"] = tuned and job.device == "cuda"
    if tuned and isinstance(dataset, TensorDataset):
        dataset, options["collate_fn"] = _Batched(*dataset.tensors), tuple
    return DataLoader(dataset, job.micro, sampler=sampler, **options)


def _optimizer(job, model, tuned, stride=1):
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=tuned or None)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: job.multiplier(step // stride))


def _endless(loader):
    while True:
        yield from loader


def framework(job, loss=mean_loss, **settings):
    from framework import Data, Runner, Schedule
    from framework.data import FixedAccumulation
    from framework.distributed.memory import allow_allocator_tuning
    from framework.optim import BF16, FP32

    allow_allocator_tuning()  # as the command line does
    model, dataset, clock = _model(job), job.data(), Clock(job, loss)
    runner = Runner(
        model,
        clock,
        Data(dataset, batch_size=job.batch, workers=job.workers),
        optimizer=partial(torch.optim.AdamW, lr=RATE),
        scheduler=Schedule(0.01).then(job.warm_up, to=1).then("rest", to=0.1, curve="cosine"),
        accumulation=FixedAccumulation(job.accumulation),
        precision=BF16() if job.bf16 else FP32(),
        duration=job.steps,
        device=job.device,
        log_every=job.log_every,
        directory="run",
        **settings,
    )
    runner.run()
    return clock.sample(exported(job.model).to(_device(job)), dataset)


def bare(job):
    """Forward and backward alone, on one batch."""
    model, dataset, clock = _model(job).to(_device(job)), job.data(), Clock(job)
    batch = [part.to(_device(job)) for part in default_collate([dataset[index] for index in range(job.micro)])]
    parameters = list(model.parameters())
    for _ in range(job.steps):
        for _ in range(job.accumulation):
            with torch.autocast(job.device, torch.bfloat16) if job.bf16 else nullcontext():
                loss = clock(model, batch)
            loss.backward()
        for parameter in parameters:
            parameter.grad = None
    return clock.sample()


def plain(job, tuned, sharded=False, log=print):
    device, dataset, clock = _device(job), job.data(), Clock(job)
    model = wrapped = _model(job).to(device)
    if job.ranks > 1:
        dist.init_process_group("nccl" if job.device == "cuda" else "gloo")
    if sharded:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)
    elif job.ranks > 1:
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    optimizer, scheduler = _optimizer(job, model, tuned)
    batches = _endless(_loader(job, dataset, tuned, divided=True))
    for step in range(1, job.steps + 1):
        for left in reversed(range(job.accumulation)):
            batch = [part.to(device, non_blocking=tuned) for part in next(batches)]
            with wrapped.no_sync() if left and wrapped is not model else nullcontext():
                with torch.autocast(job.device, torch.bfloat16) if job.bf16 else nullcontext():
                    loss = clock(wrapped, batch)
                (loss / job.accumulation if job.accumulation > 1 else loss).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=tuned or None)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % job.log_every == 0:
            log(step, {"loss": loss.item(), "grad_norm": norm.item(), "lr": scheduler.get_last_lr()[0]})
    return clock.sample(model, dataset)


def accelerate(job, tuned):
    from accelerate import Accelerator

    accelerator = Accelerator(
        cpu=job.device == "cpu",
        gradient_accumulation_steps=job.accumulation,
        mixed_precision="bf16" if job.bf16 else "no",
    )
    torch.set_num_threads(threads(job.ranks))  # it would count the cores itself
    model, dataset, clock = _model(job), job.data(), Clock(job)
    # Accelerate steps a scheduler once for each rank.
    optimizer, scheduler = _optimizer(job, model, tuned, stride=job.ranks)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, _loader(job, dataset, tuned), scheduler)
    for number, batch in zip(range(1, job.steps * job.accumulation + 1), _endless(loader)):
        with accelerator.accumulate(model):
            loss = clock(model, batch)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if number % (job.log_every * job.accumulation) == 0:
            accelerator.print(number, loss.item())
    return clock.sample(accelerator.unwrap_model(model), dataset)


def lightning(job, tuned):
    import lightning as L

    model, dataset, clock = _model(job), job.data(), Clock(job)

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            loss = clock(self.model, batch)
            self.log("loss", loss)
            return loss

        def train_dataloader(self):
            return _loader(job, dataset, tuned, divided=True)

        def configure_optimizers(self):
            optimizer, scheduler = _optimizer(job, self.model, tuned)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    L.Trainer(
        accelerator=job.device,
        devices=job.ranks,
        strategy="ddp" if job.ranks > 1 else "auto",
        precision="bf16-mixed" if job.bf16 else "32-true",
        max_steps=job.steps,
        accumulate_grad_batches=job.accumulation,
        gradient_clip_val=1.0,
        log_every_n_steps=job.log_every,
        use_distributed_sampler=False,
        enable_progress_bar=not tuned,
    ).fit(Module())
    return clock.sample(model, dataset)
