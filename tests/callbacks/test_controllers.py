import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from framework import ConfigError, RunError, Skip, Stage, Supervised
from framework.callbacks import BatchGrowth, Controller, SpikeGuard
from framework.callbacks.controller import OF_A_GROUP, OF_THE_RUN
from framework.data import FixedAccumulation, MicroBatchAccumulation
from tests.engine.scripted_callbacks import at, calling, interrupt_at, killed_at
from tests.jobs import assert_weights, classifying, result, rows
from tests.processes import on_ranks


class Counting:
    """A policy with state."""

    sizes = None

    def start(self, observation_size, action_size):
        self.sizes, self.observations, self.calls = (observation_size, action_size), [], 0

    def __call__(self, observation):
        self.observations.append(observation)
        self.calls += 1
        return [[0.5, -1], [7, math.nan], [-1, 1], [0, 0]][self.calls - 1]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def controlled(directory, *more, **settings):
    controller = Controller(Counting(), {"lr_scale": [0.25, 4], "batch_size": [4, 16]}, every=3)
    return controller, classifying(directory, callbacks=[controller, *more], log_every=1, **settings)


def test_one_ranks_policy_sets_bounded_values_on_all_and_resumes():
    def train():
        controlled("parts", interrupt_at(4))[1].run()
        controlled("parts")[1].run()
        sizes = []
        controller, runner = controlled("whole", calling("on_step_done", lambda e: sizes.append(e.run.batch_size)))
        runner.run()
        return controller.policy.sizes is not None, sizes[::3]

    assert on_ranks(2, train) == [(True, [8, 4, 4, 16]), (False, [8, 4, 4, 16])]
    assert [row["lr"] for row in rows("whole", "lr")][::3] == pytest.approx([0.01, 0.02, 0.04, 0.0025])
    assert_weights("parts", "whole")


def test_observations_have_the_announced_size_and_mask_what_is_unknown():
    def spoil(event):
        if event.step == 6:
            event.batch[0].fill_(math.nan)

    poison = calling("on_batch_ready", spoil)
    stages = {"first": Stage(7, groups={"head": {"match": "4"}}), "second": Stage(5)}
    controller, runner = controlled("run", poison, stages=stages, evaluate_every=None)
    runner.run()
    names = [*OF_THE_RUN, *(f"{group}.{name}" for group in ("default", "head") for name in OF_A_GROUP)]
    assert controller.policy.sizes == (2 * len(names), 2)
    seen = []
    for observation in controller.policy.observations:
        assert observation.abs().max() <= 1
        values, mask = observation.view(2, len(names)).tolist()
        assert all(value == 0 for value, known in zip(values, mask) if not known)
        seen.append({name: value for name, value, known in zip(names, values, mask) if known})
    row = rows(having="lr")[2]
    assert seen[0]["loss"] == pytest.approx(math.asinh(row["train/loss"]) / 5)
    norms = [10 ** (10 * seen[0][f"{group}.gradient_norm"]) for group in ("default", "head")]
    assert math.hypot(*norms) == pytest.approx(row["grad_norm"], rel=1e-4)
    assert (seen[0]["progress"], seen[0]["head.beta1"]) == pytest.approx((3 / 7, 0.9))
    assert "head.momentum" not in seen[0]
    assert (seen[1]["applied"], "loss" in seen[1], "head.weight_norm" in seen[1]) == (0, False, True)
    assert not any(name.startswith("head.") for name in seen[2])


def test_bad_actions_are_refused():
    with pytest.raises(ConfigError, match="Did you mean lr_scale"):
        Controller(Counting(), {"lr_scal": [0, 1]})
    with pytest.raises(RunError, match="from 0 to 100"):
        classifying("wide", callbacks=[Controller(Counting(), {"lr_scale": [1, 1000]})]).run()
    with pytest.raises(RunError, match="returned 2 actions, but controls lr_scale"):
        classifying("many", callbacks=[Controller(Counting(), {"lr_scale": [0, 1]})]).run()


def regression(directory, *callbacks, **settings):
    """Noisy least squares, whose loss settles at 1. Unclipped SGD gives one bad batch full effect."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, 16, generator=generator)
    targets = inputs.sum(1, keepdim=True) / 4 + torch.randn(4096, 1, generator=generator)
    data = {
        "train": TensorDataset(inputs, targets),
        "val": TensorDataset(inputs[:512], targets[:512]),
        "batch_size": 64,
    }
    options = {"optimizer": partial(torch.optim.SGD, lr=0.05), "clipping": None, "duration": 60, "evaluate_every": None}
    options |= {"model": partial(nn.Linear, 16, 1), "task": Supervised(nn.MSELoss()), "callbacks": callbacks}
    return classifying(directory, data=data | settings.pop("data", {}), **options | settings)


def shifting_targets(steps, rank=0):
    def shift(event):
        if event.step in steps and event.rank == rank:
            event.batch[1].add_(100)

    return calling("on_batch_ready", shift)


def damaging_weights(step, factor):
    def damage(event):
        if event.step == step:
            event.model.weight.data.mul_(factor)

    return calling("on_step_done", damage)


def test_the_guard_leaves_a_clean_run_as_it_is():
    regression("plain").run()
    regression("guarded", SpikeGuard()).run()
    assert_weights("guarded", "plain")


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_guard_skips_exactly_the_batches_that_are_corrupted_on_one_rank(ranks):
    bad = (40, 55, 56)

    regression("unguarded", shifting_targets(bad)).run()
    regression("skipping", at("on_batch_ready", dict.fromkeys(bad, Skip("known")))).run()
    on_ranks(ranks, lambda: regression("guarded", shifting_targets(bad, ranks - 1), SpikeGuard()).run())
    assert_weights("guarded", "skipping", 1e-5)
    assert result("unguarded")["metrics"]["val/loss"] > 5 * result("guarded")["metrics"]["val/loss"]


def diverging(directory, *more, factor=50):
    guard = SpikeGuard(patience=5, save_every=20)
    return regression(directory, guard, damaging_weights(37, factor), *more, checkpoint_every=20, max_non_finite=4)


@pytest.mark.parametrize(("ranks", "factor", "noticed"), [(1, 50, 42), (3, 50, 42), (1, math.inf, 40)])
def test_on_divergence_the_guard_returns_to_its_last_good_checkpoint(ranks, factor, noticed):
    regression("skipping", at("on_batch_ready", dict.fromkeys(range(31, noticed + 1), Skip("undone")))).run()
    on_ranks(ranks, lambda: diverging("guarded", factor=factor).run())
    assert re.findall(r"step (\d+) .*RollBack step=(\d+)", Path("guarded/run.log").read_text()) == [
        (str(noticed), "30")
    ]
    assert_weights("guarded", "skipping", 1e-5)


def test_a_guarded_run_killed_while_it_diverges_equals_the_uninterrupted_one():
    diverging("whole").run()
    killed_at(42, partial(diverging, "killed"))
    diverging("killed").run()
    assert_weights("killed", "whole")


def test_the_guard_notices_a_climb_too_slow_for_any_step_to_stand_out():
    def climb(event):
        event.model.bias.data.add_(0.03 * (event.step > 40))

    drift = calling("on_step_done", climb)
    regression("run", drift, SpikeGuard(window=10, patience=5, save_every=10), duration=200, freeze="bias").run()
    assert "RollBack" in Path("run/run.log").read_text()


def test_the_guard_accepts_data_that_has_changed_for_good():
    outcome = regression("run", shifting_targets(range(31, 61)), SpikeGuard(patience=3, retries=2)).run()
    assert (outcome.skipped, Path("run/run.log").read_text().count("RollBack")) == (9, 2)


def growing(directory, *more, **settings):
    growth = BatchGrowth(largest=40, every=1, measurements=10)
    return regression(directory, growth, *more, **{"data": {"batch_size": 8}, "duration": 70} | settings)


def test_the_batch_doubles_as_the_noise_takes_over_and_resumes_exactly():
    shapes = set()
    growing("whole", calling("on_batch_ready", lambda event: shapes.add(len(event.batch[0])))).run()
    sizes = [row["batch_growth/batch_size"] for row in rows("whole", "batch_growth/batch_size")]
    assert sizes == sorted(sizes)
    assert (set(sizes), shapes) == ({8, 16, 32}, {4})
    growing("parts", interrupt_at(15)).run()
    growing("parts").run()
    assert_weights("parts", "whole")


def test_the_batch_stays_while_all_examples_agree():
    alike = TensorDataset(torch.ones(64, 16), torch.ones(64, 1))
    growing("run", data={"train": alike, "batch_size": 8}, duration=20, accumulation=FixedAccumulation(4)).run()
    assert {row["batch_growth/batch_size"] for row in rows("run", "batch_growth/batch_size")} == {8}


def test_growth_needs_microbatches_to_compare():
    with pytest.raises(RunError, match="needs two"):
        growing("run", accumulation=MicroBatchAccumulation(8)).run()
