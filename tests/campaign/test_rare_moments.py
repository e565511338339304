"""Faults at moments that chance seldom finds."""

import multiprocessing
import os
import resource
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import IterableDataset

from framework import RollBack, RunError, Save
from framework.trackers import TensorBoard
from tests.campaign.play import warm_up
from tests.jobs import InterruptAt, assert_weights, classifying, points, result, rows, saved_steps
from tests.processes import Command, cli, on_ranks
from tests.report.folders import summary
from tests.toy import heal, waiting

SWEEP = ("-m", "experiment=toy", "sweep.jobs=1", "hydra.sweep.dir=sweep")


@pytest.fixture(scope="module", autouse=True)
def warm():
    warm_up()


class Unreliable(IterableDataset):
    """On the last rank, its connection drops just before it would have ended."""

    def __init__(self, divides_itself):
        self.divides_itself = divides_itself

    def __iter__(self):
        yield from zip(*points(24).tensors)
        if (not dist.is_initialized() or dist.get_rank() == 1) and not Path("healed").exists():
            raise ConnectionError


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("divides_itself", [False, True])
def test_a_stream_that_fails_at_the_end_of_an_epoch_goes_on_exactly(divides_itself, ranks):
    def train(directory):
        classifying(directory, data={"train": Unreliable(divides_itself)}, log_every=1).run()

    with pytest.raises(ConnectionError):
        on_ranks(ranks, lambda: train("run"))
    heal()
    on_ranks(ranks, lambda: (train("run"), train("straight")))
    assert_weights("run", "straight")
    assert rows("run") == rows("straight")


def test_a_dead_worker_fails_the_run_between_steps_and_is_named():
    class Kill:
        def on_update_starting(self, event):
            if event.step == 2:
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
                time.sleep(0.3)  # in which torch would raise

    with pytest.raises(RunError, match="A data loader worker was killed by SIGKILL"):
        on_ranks(1, classifying(data={"workers": 1, "val": None}, callbacks=[Kill()]).run)
    assert saved_steps() == [2]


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


def test_a_report_that_is_older_than_a_result_is_written_again(toy):
    cli(*SWEEP, "task.fault=raise", status=1)
    heal()
    (job,) = Path("sweep").glob("*/result.json")
    cli(f"resume={job.parent}")  # as if the sweep had been killed after its last job
    cli("resume=sweep")
    assert [row["status"] for row in summary("sweep")] == ["completed"]


def test_a_failure_that_has_not_yet_been_tried_again_leaves_a_sweep_interrupted(toy):
    cli(*SWEEP, "seed=0,1", "task.fault=raise", status=1)
    command = Command("resume=sweep", "task.fault=wait").until(waiting)
    os.kill(command.pid, signal.SIGTERM)
    command.until(lambda: "Stopping" in command.output)
    heal()
    assert "To continue" in command.wait(75).output


def test_a_result_that_is_damaged_during_a_sweep_fails_only_its_job(toy):
    command = Command(*SWEEP, "task.fault=none,wait").until(waiting)
    Path("sweep/task.fault-none/result.json").write_text("{")
    heal()
    assert "Error" not in command.wait(1).output
    assert [row["status"] for row in summary("sweep")] == ["damaged", "completed"]
    assert "Delete it" in cli("resume=sweep", status=1)
    Path("sweep/task.fault-none/result.json").unlink()
    cli("resume=sweep")
    assert [row["status"] for row in summary("sweep")] == ["completed"] * 2


def test_a_job_that_can_write_nothing_still_tells_the_sweep_why(toy):
    command = Command(*SWEEP, "task.fault=wait").until(waiting)
    resource.prlimit(waiting()[0], resource.RLIMIT_FSIZE, (0, 0))
    heal()
    assert "failed: Could not write" in command.wait(1).output and "File too large" in command.output
    assert not list(Path("sweep").rglob("*.partial"))
