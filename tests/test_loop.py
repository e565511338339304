"""The order of what follows a step, pausing, and what a call from Python leaves behind."""

import gc
import logging
import os
import random
import signal
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from framework import ConfigError, Evaluate, RollBack, Save, Schedule, Set, Stage, Stop, load_weights
from framework.callbacks import EarlyStopping
from framework.trackers import CSV, TensorBoard
from tests.engine.scripted_callbacks import at, calling, killed_at
from tests.jobs import assert_weights, classifying, network, points, result, rows, saved_steps, weights
from tests.processes import on_ranks


def plain_validation_loss(state):
    model = network().eval()
    model.load_state_dict(state)
    inputs, targets = points(9, 1).tensors
    return F.cross_entropy(model(inputs), targets).item()


def rolled_back_at(step, directory="run", *callbacks, target=2, **settings):
    """A run that saves step 2, and returns there from the evaluation at `step`, which is a new best."""
    script = [at("on_step_done", {2: Save("early")}), at("on_evaluated", {step: RollBack("again", target)})]
    options = {"duration": 8, "evaluate_every": 6, "checkpoint_keep": 1, "log_every": 1, **settings}
    return classifying(directory, callbacks=[*script, *callbacks], **options)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("target", [2, None], ids=["named", "newest"])
def test_the_best_checkpoint_holds_the_scored_weights_when_the_evaluation_rolls_back(ranks, target):
    on_ranks(ranks, rolled_back_at(6, target=target).run)
    best = result()["best"]
    assert best["step"] == 6
    assert plain_validation_loss(load_weights("run")) == pytest.approx(best["value"], abs=1e-6)
    # The roll-back itself is the one that the step could have asked for.
    script = at("on_step_done", {2: Save("early"), 6: RollBack("again", 2)})
    on_ranks(ranks, classifying("from_the_step", callbacks=[script], duration=8, evaluate_every=None).run)
    assert_weights("run", "from_the_step")


@pytest.mark.parametrize("ending", ["pause", "kill", "exception"])
def test_a_resume_repeats_the_roll_back_that_followed_its_checkpoint(ending):
    rolled_back_at(6, "whole").run()
    if ending == "pause":
        rolled_back_at(6).run(pause_at=6)
    elif ending == "kill":
        killed_at(7, partial(rolled_back_at, 6, "run"))
    else:
        with pytest.raises(ZeroDivisionError):
            rolled_back_at(6, "run", calling("on_batch_ready", lambda event: 1 / 0 if event.step == 7 else None)).run()
    assert saved_steps() == [2, 6]
    rolled_back_at(6).run()
    assert_weights("run", "whole")
    assert rows() == rows("whole")
    assert plain_validation_loss(load_weights("run")) == pytest.approx(result()["best"]["value"], abs=1e-6)


def test_a_roll_back_from_the_last_evaluation_decides_the_final_weights_but_not_the_best():
    classifying("two_steps", duration=2).run()
    for _ in range(2):  # The second call finds the run finished.
        model = network()
        model.load_state_dict(network_at_seed_0().state_dict())
        best = rolled_back_at(6, duration=6, model=model).run().best
        assert_weights("two_steps", model)
    assert_weights("run", "two_steps")
    torch.testing.assert_close(load_weights("run", "last"), weights(), rtol=0, atol=0)
    assert plain_validation_loss(load_weights("run", "best")) == pytest.approx(best["value"], abs=1e-6)


def network_at_seed_0():
    torch.manual_seed(0)
    return network()


def test_an_evaluation_asked_for_at_the_start_scores_step_0():
    classifying("plain").run()
    classifying(callbacks=[at("on_run_start", {0: Evaluate("baseline")})], evaluate_every=None).run()
    first, last = rows(having="val/loss")
    assert (first["step"], last["step"]) == (0, 12)
    assert first["val/loss"] == pytest.approx(plain_validation_loss(network_at_seed_0().state_dict()), abs=1e-6)
    assert_weights("run", "plain")


def test_a_run_that_got_worse_has_step_0_as_its_best_also_after_a_kill():
    def diverging(directory, *callbacks):
        baseline = calling("on_run_start", lambda event: Evaluate("baseline"))
        uphill = partial(torch.optim.SGD, lr=0.1, maximize=True)
        callbacks = [baseline, EarlyStopping(patience=2), *callbacks]
        return classifying(directory, optimizer=uphill, callbacks=callbacks, evaluate_every=3)

    assert diverging("whole").run().step == 6
    killed_at(2, partial(diverging, "run"))
    assert saved_steps() == [0]
    assert diverging("run").run().best["step"] == 0
    assert rows() == rows("whole")
    torch.testing.assert_close(load_weights("run"), dict(network_at_seed_0().state_dict()), rtol=0, atol=0)


def test_a_stop_from_a_saved_checkpoint_still_ends_the_run_properly():
    stopped = classifying(callbacks=[at("on_checkpoint_saved", {5: Stop("enough")})], checkpoint_every=5).run()
    assert (stopped.status, stopped.step) == ("stopped", 5)
    assert [row["step"] for row in rows()][-2:] == [5, 5]


def test_a_duration_set_by_an_evaluation_moves_the_intervals_at_once_so_that_a_resume_agrees():
    def longer(directory):
        return classifying(
            directory, callbacks=[at("on_evaluated", {3: Set("duration", 16, "more")})], evaluate_every="25%"
        )

    longer("whole").run()
    longer("run").run(pause_at=3)
    longer("run").run()
    assert [row["step"] for row in rows("whole", "val/loss")] == [3, 4, 8, 12, 16]
    assert rows() == rows("whole")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_pauses_at_every_step_ends_as_one_that_never_did(ranks):
    stages = {"head": Stage(3, freeze="0"), "all": Stage(4, scheduler=Schedule().then("rest", to=0, curve="cosine"))}
    job = partial(classifying, stages=stages, log_every=2, evaluate_every=3)

    def train():
        job("whole").run()
        return [(each.status, each.step, each.reason) for each in (job().run(pause_at=step) for step in range(1, 8))]

    expected = [("interrupted", step, "paused") for step in range(1, 7)] + [("completed", 7, None)]
    assert on_ranks(ranks, train) == [expected] * ranks
    assert_weights("run", "whole")
    assert rows() == rows("whole")
    assert result()["best"] == result("whole")["best"]


def test_a_pause_that_the_run_has_passed_trains_nothing():
    classifying().run(pause_at=5)
    assert classifying().run(pause_at=3).step == 5
    with pytest.raises(ConfigError, match="pause_at must be a whole number"):
        classifying().run(pause_at=0)


def state_of_the_process():
    loggers = [logging.getLogger(name) for name in ("", "framework", "experiments")]
    return {
        "environment": dict(os.environ),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "loggers": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        "gc": (gc.isenabled(), gc.get_freeze_count() > 0),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "threads": threading.active_count(),
        "files": len(os.listdir("/proc/self/fd")),
    }


@pytest.mark.parametrize("mode", ["run", "evaluate", "write_predictions", "failing"])
def test_a_call_leaves_its_process_as_it_found_it(mode):
    def fail(event):
        if mode == "failing" and event.step == 5:
            raise ValueError("broken")

    def call():
        job = classifying(threads=2, trackers=[TensorBoard(), CSV()], callbacks=[calling("on_step_done", fail)])
        before = state_of_the_process()
        if mode == "failing":
            with pytest.raises(ValueError, match="broken"):
                job.run()
        else:
            getattr(job, mode)()
        return [name for name, value in state_of_the_process().items() if value != before[name]]

    assert on_ranks(1, call) == [[]]
