"""Skipping, resuming and changing layout."""

import signal
from functools import partial

import pytest
import torch
from torch.utils.data import TensorDataset

from framework import DropGradients, RollBack, Set, Skip
from framework.callbacks import EMA
from framework.optim import FP16
from framework.parallel import DDP, FSDP, Pipeline
from tests.engine.scripted_callbacks import at
from tests.jobs import assert_weights, classifying, network, plain_loop, points, result, rows, saved_steps
from tests.parallel.layouts import EXAMPLES, LAYOUTS, Stack, job, on_layouts
from tests.processes import on_ranks


class Interrupt:
    """Signals the last rank at these steps."""

    def __init__(self, *steps):
        self.steps = steps

    def on_step_done(self, event):
        run = event.run
        if run.progress.step in self.steps and run.world.rank == run.world.size - 1:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("ranks", "names"), [(2, ["tensor", "interleaved"]), (3, ["fsdp"]), (4, ["fsdp-pipeline"])])
def test_an_interrupted_run_ends_with_the_same_bits(ranks, names):
    model = partial(Stack, tied=True, dropout=0.3)

    def train(name, parallel):
        job(f"{name}-whole", parallel, model, 5).run()
        return [job(name, parallel, model, 5, callbacks=[Interrupt(2)]).run().status for _ in range(2)]

    statuses = on_layouts(ranks, train, {name: LAYOUTS[ranks][name] for name in names})[0]
    for name in names:
        assert statuses[name] == ["interrupted", "completed"]
        assert_weights(name, f"{name}-whole")


def test_a_steered_fsdp_run_resumes_exactly_and_watching_it_changes_nothing():
    after = {2: [Set("lr_scale", 0.5, "test"), Set("batch_size", 10, "test")], 5: RollBack("test", 2)}
    during = {3: Skip("test"), 6: DropGradients("0", "test")}

    def train(directory, *more, **settings):
        callbacks = [EMA(), at("on_step_done", after), at("on_gradients_unscaled", during), *more]
        options = {"model": partial(network, batch_norm=True), "precision": FP16(initial_scale=2**17), "duration": 8}
        options |= {"parallel": FSDP(blocks=["0", "4"]), "checkpoint_every": 2, "checkpoint_keep": None}
        return classifying(directory, callbacks=callbacks, **options, **settings).run().status

    def main():
        train("whole", evaluate_every=None)
        return [train("run", Interrupt(2, 5), evaluate_every=3, log_every=1) for _ in range(3)]

    assert on_ranks(2, main)[0] == ["interrupted", "interrupted", "completed"]
    assert_weights("run", "whole")


def test_a_run_continues_on_other_layouts():
    tied = partial(Stack, tied=True)
    steps = []
    for ranks, parallel in [(2, FSDP()), (3, DDP()), (2, Pipeline()), (4, LAYOUTS[4]["fsdp-tensor"]), (1, DDP())]:
        runner = job("run", parallel, tied, 12, callbacks=[Interrupt(len(steps) * 2 + 1 if ranks > 1 else None)])
        steps.append(on_ranks(ranks, lambda runner=runner: runner.run().step)[0])
    assert steps == sorted(set(steps)) and steps[-1] == 12
    assert_weights("run", plain_loop(tied, EXAMPLES, 13, 12, max_norm=0.3)[0], 1e-9)


def test_a_nan_on_one_rank_leaves_no_trace():
    inputs, targets = points(36).tensors
    spoilt = inputs.clone()
    spoilt[[10, 35]] = torch.nan  # in the first step and the last, on the last rank
    model = partial(network, dropout=0.0, batch_norm=True)

    def train(name, parallel):
        for directory, dataset in {"spoilt": (spoilt, targets), "clean": (inputs[12:24], targets[12:24])}.items():
            data = {"train": TensorDataset(*dataset), "batch_size": 12, "shuffle": False}
            classifying(f"{name}-{directory}", model=model, data=data, duration="1epoch", parallel=parallel).run()

    layouts = {"fsdp": FSDP(), "pipeline": Pipeline(split_points=["1", "4"])}
    on_layouts(3, train, layouts)
    for name in layouts:
        assert (result(f"{name}-spoilt")["skipped"], result(f"{name}-spoilt")["updates"]) == (2, 1)
        assert_weights(f"{name}-spoilt", f"{name}-clean")


def test_a_damaged_shard_falls_back_to_the_checkpoint_before(tmp_path):
    def train(directory, **settings):
        return job(directory, FSDP(), partial(Stack, dropout=0.3), 8, checkpoint_every=2, **settings).run().status

    on_ranks(2, lambda: [train("whole"), train("run", callbacks=[Interrupt(4)])])
    shard = tmp_path / f"run/checkpoints/step-{saved_steps()[-1]:06d}/rank-1.safetensors"
    content = shard.read_bytes()
    shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    on_ranks(2, lambda: train("run"))
    assert_weights("run", "whole")
    assert [row["step"] for row in rows()] == list(range(1, 9))
