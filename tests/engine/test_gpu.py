"""Paths that differ on a GPU. Each test also runs on the CPU, and in a child, so that this process can still fork."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode

from framework import Schedule, Supervised, accuracy
from framework.callbacks import EMA, Statistics
from framework.data import AutoAccumulation, FixedAccumulation
from framework.optim import BF16, FP16, FP32, FP64, AutoPrecision
from tests.jobs import (
    Augmented,
    Tagger,
    assert_weights,
    classifying,
    network,
    plain_loop,
    rows,
    run_in_pieces,
    sequences,
    tag,
    tagging,
)
from tests.processes import cli, on_ranks

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SCHEDULE = Schedule(0.1).then(3, to=1).then("rest", to=0.1, curve="cosine")


def plainly_trained(*arguments, **options):
    """The plain loop's model. With a GPU, a backward pass starts threads that would hang this process's forks."""
    (model,) = on_ranks(1, lambda: plain_loop(Tagger, *arguments, **options)[0])
    return model


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    NAMES = ("item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__")

    def __init__(self):
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*args, **(kwargs or {}))


@on_each_device
@pytest.mark.parametrize("precision", [FP64(), FP32(), BF16(), FP16()], ids=["fp64", "fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)], ids=["adamw", "sgd"])
def test_between_log_steps_nothing_is_read_from_the_device(device, precision, optimizer):
    def train():
        task, seen = Supervised(nn.CrossEntropyLoss(), {"accuracy": accuracy}), []

        def watched(model, batch):
            seen.append(reads.count)
            if device == "cuda":  # two calls make a step
                torch.cuda.set_sync_debug_mode("error" if 20 < len(seen) < 39 else "default")
            return task(model, batch)

        settings = {"scheduler": SCHEDULE, "accumulation": FixedAccumulation(2), "duration": 25, "log_every": 10}
        data, model = {"val": None, "batch_size": 10}, partial(network, batch_norm=True)
        job = classifying(model=model, task=watched, data=data, precision=precision, optimizer=optimizer, **settings)
        job.device, job.evaluate_every = device, None
        with Reads() as reads:
            job.run()
        return seen

    (seen,) = on_ranks(1, train)
    assert seen[19] < seen[20] == seen[39] < seen[40]


@on_each_device
def test_the_update_is_the_plain_loops(device):
    examples = sequences(20)
    on_ranks(1, tagging(examples, 8, 10, device=device, accumulation=FixedAccumulation(3)).run)
    assert_weights("run", plainly_trained(examples, 8, 10), 1e-10)


@on_each_device
def test_automatic_precision_follows_the_schedule_and_the_plain_loop(device):
    examples, sgd = sequences(20), partial(torch.optim.SGD, lr=0.1)
    halving = Schedule().then(4, to=1 / 16, curve="exponential")
    job = tagging(examples, 8, 4, device=device, precision=AutoPrecision(), optimizer=sgd, scheduler=halving)
    on_ranks(1, job.run)
    model = plainly_trained(examples, 8, 4, sgd, multiplier=lambda step: 0.5**step)
    assert_weights("run", model.float(), 2e-3)


@on_each_device
def test_a_run_with_workers_and_callbacks_resumes_exactly(device):
    def job(directory, callbacks=()):
        data, callbacks = {"train": Augmented(30), "workers": 2}, [*callbacks, EMA(), Statistics(every=3)]
        return classifying(
            directory, data=data, device=device, scheduler=SCHEDULE, precision=FP16(), callbacks=callbacks
        )

    on_ranks(1, lambda: (job("straight").run(), run_in_pieces(partial(job, "run"), 5)))
    assert_weights("run", "straight")
    assert rows() == rows("straight")


@pytest.mark.gpu
def test_running_out_of_gpu_memory_halves_the_microbatch():
    def greedy(model, batch):
        torch.empty(2**40 * (len(batch["tokens"]) > 2), device="cuda")
        return tag(model, batch)

    examples = sequences(16)
    on_ranks(1, tagging(examples, 8, 4, task=greedy, device="cuda", accumulation=AutoAccumulation()).run)
    assert_weights("run", plainly_trained(examples, 8, 4), 1e-10)


@pytest.mark.parametrize(
    ("device", "mode"),
    [("cpu", "true"), *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in ("true", "reduce-overhead"))],
)
def test_compiled_steps_match_eager_ones(device, mode):
    for directory, setting in {"eager": "false", "run": mode}.items():
        options = ("model.dropout=0", "precision=fp32", "optimizer=sgd", "accumulation.steps=2", "duration=10")
        cli(*options, "data.val=null", f"device={device}", f"compile={setting}", f"hydra.run.dir={directory}")
    assert_weights("run", "eager", 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_gpus_match_the_cpu(layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = ("model.dropout=0", "precision=fp64", "duration=10")
    cli(*options, "device=cpu", "hydra.run.dir=cpu")
    cli(*options, "device=cuda", "ranks=2", f"parallel={layout}", "hydra.run.dir=run")
    assert_weights("run", "cpu", 1e-9)


@pytest.mark.gpu
def test_sweep_jobs_share_a_gpu_and_predict_on_it():
    cli("-m", "device=cuda", "seed=0,1", "sweep.jobs=2", "duration=200", "hydra.sweep.dir=sweep")
    for device in ("cpu", "cuda"):
        cli("mode=predict", "source=sweep/seed-1", "precision=fp32", f"device={device}", f"hydra.run.dir={device}")
    outputs = [load_file(f"{device}/predictions/predictions.safetensors") for device in ("cpu", "cuda")]
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
