"""Saving, resuming, loading and exporting."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from framework import Data, Runner, Supervised
from framework.core.files import fsync
from tests.benchmarks import models, trainers
from tests.benchmarks.harness import Sample, compare, isolated, now

EVERY, SAVES = 20, 3


def wide():
    """84 M parameters, which with AdamW's moments make 1 GB."""
    layers = [layer for _ in range(20) for layer in (nn.Linear(2040, 2040), nn.LayerNorm(2040))]
    return nn.Sequential(nn.Linear(64, 2040), *layers, nn.Linear(2040, 10))


def save(options):
    """Each run saves three times. The first save, which allocates, is left out of both figures."""
    job = trainers.Job(wide, models.points, batch=32, steps=EVERY * (SAVES + 1), device=options.device)

    def outcome(stalls, starts):
        quiet = starts[EVERY - 1] - starts[2]
        busy = (starts[-1] - starts[2 * EVERY - 1]) / (len(starts) - 2 * EVERY)
        slowdown = busy / (quiet / (EVERY - 3)) - 1
        return Sample(
            statistics.median(stalls[1:SAVES]), note=f"a save every {EVERY} steps adds {slowdown:.0%} to the run"
        )

    def timed_loss(starts):
        return lambda model, batch: starts.append(now()) or models.mean_loss(model, batch)

    def ours():
        from framework.loop import Loop

        stalls, starts, real = [], [], Loop.save

        def timed(loop, actions):
            began = now()
            real(loop, actions)
            stalls.append(now() - began)

        Loop.save = timed
        trainers.framework(job, timed_loss(starts), checkpoint_every=EVERY)
        return outcome(stalls, starts)

    def peer(background):
        import torch.distributed.checkpoint as dcp

        model, dataset = wide().to(job.device), job.data()
        optimizer, stalls, starts, saving = torch.optim.AdamW(model.parameters(), fused=True), [], [], None
        for step in range(1, job.steps + 1):
            timed_loss(starts)(model, [part.to(job.device) for part in dataset[step : step + job.batch]]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % EVERY == 0 and step < job.steps:
                began, state = now(), {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                if saving:
                    saving.result()
                if background:
                    saving = dcp.async_save(state, checkpoint_id=f"step-{step}", no_dist=True)
                else:
                    torch.save(state, f"step-{step}.pt")
                stalls.append(now() - began)
        if saving:
            saving.result()
        return outcome(stalls, starts)

    contenders = {
        "framework": ours,
        "async_save": partial(peer, True),
        "torch.save, with no fsync": partial(peer, False),
    }
    isolate = {name: partial(isolated, each) for name, each in contenders.items()}
    compare("Training blocked by a save of 1 GB", isolate, options, "s", rounds=2)


def resume(options, length=10**8, done=10**7):
    dataset = TensorDataset(torch.zeros(1, 1).expand(length, 1), torch.ones(1, 1).expand(length, 1))

    def ours():
        job = partial(
            Runner, partial(nn.Linear, 1, 1), Supervised(nn.MSELoss()), directory="run", device=options.device
        )
        job(Data(dataset, batch_size=done // 10), duration=10).run()
        began = now()
        job(Data(dataset, batch_size=64), duration=11).run()
        return Sample(now() - began)

    def accelerate():
        from accelerate import skip_first_batches

        began = now()
        next(iter(skip_first_batches(DataLoader(dataset, 64, shuffle=True), done // 64)))
        return Sample(now() - began)

    contenders = {
        "framework, a step and its save": partial(isolated, ours),
        "accelerate, the first batch": partial(isolated, accelerate),
    }
    compare(f"Resuming {done:,} examples into {length:,}", contenders, options, "s", rounds=1)


def weights(options):
    from framework.checkpoint.weights import ModelState, export, read_weights

    def timed(action):
        def sample():
            model = wide().to(options.device)
            began = now()
            action(model)
            return Sample(now() - began)

        return partial(isolated, sample)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        isolated(lambda: save_file(wide().state_dict(), path))
        loading = {
            "framework": timed(lambda model: ModelState(model).load(read_weights(path), "file")),
            "safetensors": timed(lambda model: model.load_state_dict(load_file(path))),
        }
        compare("Loading 340 MB of weights", loading, options, "s")
        exporting = {
            "framework": timed(lambda model: export(read_weights(path), Path(), 5e9)),
            "safetensors, with fsync": timed(lambda model: save_file(model.state_dict(), "out") or fsync(Path("out"))),
        }
        compare("Exporting 340 MB of weights", exporting, options, "s")
