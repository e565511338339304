"""The order of what follows a step, pausing, and what a call from Python leaves behind."""

import gc
import logging
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from framework import ConfigError, Evaluate, RollBack, Save, Schedule, Set, Stage, Stop, load_weights
from framework.callbacks import EarlyStopping
from framework.trackers import CSV, TensorBoard
from tests.engine.scripted_callbacks import at, calling, killed_at
from tests.jobs import InterruptAt, assert_weights, classifying, network, points, result, rows, saved_steps, weights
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


def test_a_second_roll_back_does_not_return_to_the_weights_that_the_first_rejected():
    classifying("two_steps", duration=2).run()
    reject = at("on_evaluated", dict.fromkeys((4, 6), RollBack("worse")))
    classifying(duration=6, evaluate_every=2, checkpoint_every=2, callbacks=[reject]).run()
    assert_weights("run", "two_steps")


@pytest.mark.parametrize("handler", ["on_step_done", "on_metrics_logged", "on_evaluated"])
def test_a_roll_back_rescues_weights_that_are_not_finite_from_any_handler(handler):
    def spoil(event):
        if event.step == 4:
            event.model[0].weight.data.fill_(torch.inf)

    options = {"duration": 6, "log_every": 2, "evaluate_every": 2, "checkpoint_every": 2}
    classifying("plain", callbacks=[at("on_step_done", {4: RollBack("back")})], **options).run()
    classifying(callbacks=[calling("on_step_done", spoil), at(handler, {4: RollBack("back")})], **options).run()
    assert_weights("run", "plain")


def test_a_roll_back_passes_over_a_damaged_newest_checkpoint():
    def damage(event):
        if event.step == 4:
            (event.path / "rank-0.safetensors").write_bytes(b"torn")

    classifying("two_steps", duration=2).run()
    callbacks = [calling("on_checkpoint_saved", damage), at("on_step_done", {5: RollBack("back")})]
    classifying(duration=5, checkpoint_every=2, evaluate_every=None, callbacks=callbacks).run()
    assert_weights("run", "two_steps")


@pytest.mark.parametrize("evaluate_every", [None, 2])
@pytest.mark.parametrize("handler", ["on_checkpoint_saved", "on_run_start"])
def test_a_roll_back_with_a_stop_decides_the_final_weights(handler, evaluate_every):
    classifying("two_steps", duration=2).run()
    job = partial(classifying, log_every=2, checkpoint_every=2, checkpoint_keep=None, evaluate_every=evaluate_every)
    job().run(pause_at=4 if handler == "on_run_start" else 3)
    best = job(callbacks=[at(handler, {4: [RollBack("back", 2), Stop("enough")]})]).run().best
    assert_weights("run", "two_steps")
    assert plain_validation_loss(load_weights("run")) == pytest.approx(best["value"], abs=1e-6)


def test_a_save_asked_for_on_resuming_pins_that_checkpoint_and_does_not_rewrite_it():
    job = partial(classifying, checkpoint_keep=1, evaluate_every=None)
    job().run(pause_at=3)
    written = Path("run/checkpoints/step-000003/manifest.json").stat().st_ino
    job(callbacks=[at("on_run_start", {3: Save("start", keep=True)})]).run()
    assert saved_steps() == [3, 12]
    assert Path("run/checkpoints/step-000003/manifest.json").stat().st_ino == written


def test_the_same_model_goes_on_from_a_frozen_stage():
    job = partial(classifying, stages={"head": Stage(4, freeze="0"), "all": Stage(4)})
    job("whole").run()
    runner = job(model=network_at_seed_0())
    runner.run(pause_at=2)
    runner.run()
    assert_weights("run", "whole")


@pytest.mark.parametrize("finished_scheduler", [False, True])
def test_the_same_optimizer_and_scheduler_go_on_where_they_paused(finished_scheduler):
    model = network_at_seed_0()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    halving = partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)
    scheduler = halving(optimizer) if finished_scheduler else halving
    runner = classifying(model=model, optimizer=optimizer, scheduler=scheduler, log_every=1)
    runner.run(pause_at=5)
    runner.run()
    assert [row["lr"] for row in rows(having="lr")] == pytest.approx([0.01 / 2 ** (step // 2) for step in range(12)])


def test_a_signal_to_one_call_does_not_end_the_next_in_another_thread():
    assert classifying("first", callbacks=[InterruptAt(2)]).run().status == "interrupted"
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(classifying().run).result().status == "completed"
