"""submitit's local mode, in which every task is a real interpreter."""

import os
import signal
from pathlib import Path

import pytest

from tests.jobs import assert_weights, result, rows
from tests.launch.orders import PROBE, held, order, starts
from tests.processes import Command, cli

pytestmark = pytest.mark.usefixtures("probe")
LOCAL = ("-m", PROBE, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep")
TWO_TASKS = "hydra.launcher.tasks_per_node=2"


def test_a_preempted_job_requeues_and_ends_as_if_undisturbed():
    order("SIGUSR2")
    cli(*LOCAL, "tracker=wandb", "+tracker.wandb.settings={x_disable_stats:true,x_disable_meta:true}")
    assert starts() == 2
    first, second = Path("sweep/run/wandb").glob("offline-run-*/*.wandb")
    assert first.name == second.name  # the run's id
    assert [row["step"] for row in rows("sweep/run", "train/loss")] == list(range(1, 13))
    assert {path.name for path in Path("sweep").iterdir() if path.is_dir()} == {"run", ".code", ".submitit"}
    cli(PROBE, "hydra.run.dir=plain")
    assert_weights("sweep/run", "plain")


def test_two_tasks_are_two_ranks_and_requeue_together():
    order("SIGUSR2", rank=1)
    cli(*LOCAL, TWO_TASKS)
    assert (starts(rank=0), starts(rank=1)) == (2, 2)
    cli(PROBE, "ranks=2", "hydra.run.dir=plain")
    assert_weights("sweep/run", "plain")


def test_one_task_can_start_ranks_and_be_preempted():
    order("SIGUSR2 parent", rank=1)
    cli(*LOCAL, "ranks=2")
    assert (starts(rank=0), starts(rank=1)) == (2, 2)
    cli(PROBE, "ranks=2", "hydra.run.dir=plain")
    assert_weights("sweep/run", "plain")


def test_the_result_names_the_task_that_failed():
    order("raise", rank=1)
    cli(*LOCAL, TWO_TASKS, status=1)
    assert result("sweep/run")["reason"] == "On rank 1: ArithmeticError: as ordered"


def test_a_killed_job_is_retried():
    order("SIGKILL")
    assert "trying again" in cli(*LOCAL, "sweep.retries=1")
    assert (starts(), result("sweep/run")["status"]) == (2, "completed")


def test_fail_fast_saves_running_jobs_and_starts_no_more():
    order("hold", seed=1)
    first = order("hold", seed=0)
    command = Command(*LOCAL, "seed=0,1,2", "sweep.jobs=2", "sweep.fail_fast=true")
    command.until(lambda: held(0) and held(1))
    Path("sweep/seed-0/.weights.partial").touch()  # in the way of the final weights
    first.unlink()
    command.wait(1)
    assert [result(f"sweep/seed-{seed}")["status"] for seed in (0, 1)] == ["failed", "interrupted"]
    assert starts(2) == 0


def test_ctrl_c_saves_the_jobs_and_does_not_requeue_them():
    order("hold")
    command = Command(*LOCAL).until(held)
    os.killpg(command.pid, signal.SIGINT)
    command.wait(75)
    assert (starts(), result("sweep/run")["status"], result("sweep/run")["step"]) == (1, "interrupted", 5)


def test_a_job_that_outlived_its_command_is_followed_and_not_started_again():
    hold = order("hold")
    first = Command(*LOCAL).until(held)
    try:
        os.kill(first.pid, signal.SIGKILL)
        assert "still queued or running" in cli("resume=sweep", "hydra/launcher=fork", status=2)
        assert "with its earlier settings" in cli("resume=sweep", "optimizer.lr=0.5", status=2)
        second = Command("resume=sweep")
        second.until(lambda: "not submitted again" in second.output)
    finally:
        hold.unlink()
    second.wait(0)
    first.wait()
    assert (starts(), result("sweep/run")["status"]) == (1, "completed")


def test_ranks_that_contradict_the_tasks_are_refused():
    assert "each task is a rank" in cli(*LOCAL, TWO_TASKS, "ranks=3", status=2)
    assert not Path("sweep").exists()
