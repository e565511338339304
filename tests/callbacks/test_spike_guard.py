import math
import re
from functools import partial
from pathlib import Path

import pytest

from framework import Skip
from framework.callbacks import SpikeGuard
from tests.engine.scripted_callbacks import at, calling, killed_at
from tests.jobs import assert_weights, regression, result
from tests.processes import on_ranks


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
