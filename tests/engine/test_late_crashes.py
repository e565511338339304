"""What a crash around a run's last save or its result leaves behind."""

from functools import partial
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework import RollBack, Save
from framework.trackers import TensorBoard
from tests.jobs import InterruptAt, assert_weights, classifying, points, result, saved_steps


def test_the_checkpoint_before_a_damaged_one_still_has_what_it_pinned():
    class Guard:
        def on_step_done(self, event):
            return {1: Save("good", keep=True), 7: RollBack("bad", 1), 8: Save("good", keep=True)}.get(event.step)

    job = partial(classifying, data={"val": None}, checkpoint_every=2)
    job("straight", callbacks=[Guard()]).run()
    job(callbacks=[Guard(), InterruptAt(8)]).run()
    Path("run/checkpoints/step-000008/manifest.json").unlink()
    job(callbacks=[Guard()]).run()
    assert_weights("run", "straight")
    assert saved_steps() == [8, 10, 12]


def test_test_scores_reach_tensorboard_once_after_a_kill_just_before_the_result():
    for _ in range(3):
        Path("run/result.json").unlink(missing_ok=True)
        classifying(data={"test": points(5)}, trackers=[TensorBoard()]).run()
    (point,) = EventAccumulator("run/tensorboard").Reload().Scalars("test/loss")
    assert (point.step, point.value) == (12, pytest.approx(result()["metrics"]["test/loss"]))


def test_a_run_is_not_finished_until_its_callbacks_have_closed():
    class Last:
        def on_run_start(self, event):
            pass

        def close(self):
            seen.append(Path("run/result.json").exists())

    seen = []
    classifying(callbacks=[Last()]).run()
    assert seen == [False]
