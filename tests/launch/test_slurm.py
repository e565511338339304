"""Slurm's side is played by its variables, and by scripts in place of its commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from framework.launch.clusters import join_tasks
from framework.sweep.scheduler import SweepScheduler
from tests.jobs import assert_weights, result
from tests.launch.orders import PROBE, order, starts
from tests.processes import Command, cli

pytestmark = pytest.mark.usefixtures("probe")
SLURM = ("-m", PROBE, "hydra/launcher=slurm", "hydra.sweep.dir=sweep")


def task(rank, **more):
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "NODEID": 0}
    return {f"SLURM_{name}": str(value) for name, value in (step | {"PROCID": rank, "LOCALID": rank} | more).items()}


@pytest.mark.parametrize("directory", [[], ["hydra.run.dir=outputs/${now:%H%M%S%f}/${now:%S}"]], ids=["plain", "deep"])
def test_a_requeued_job_continues_in_its_directory(directory):
    order("SIGTERM")
    cli(PROBE, *directory, env={"SLURM_JOB_ID": "7"}, status=75)
    cli(PROBE, *directory, env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"})
    (run,) = Path("outputs").glob("*/*")
    cli(PROBE, "hydra.run.dir=plain")
    assert_weights(run, "plain")


def test_other_jobs_and_other_commands_of_a_job_get_their_own_directories():
    cli(PROBE, env={"SLURM_JOB_ID": "7"})
    cli(PROBE, env={"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"})
    cli(PROBE, "seed=1", env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"})
    assert len(list(Path("outputs/probe").iterdir())) == 3


def test_the_tasks_of_a_step_are_one_run_also_after_a_requeue():
    order("SIGTERM", rank=1)
    for restarts, status in enumerate([75, 0]):
        for command in [Command(PROBE, env=task(rank, RESTART_COUNT=restarts)) for rank in range(2)]:
            command.wait(status)
    (run,) = Path("outputs/probe").iterdir()
    cli(PROBE, "ranks=2", "hydra.run.dir=plain")
    assert_weights(run, "plain")


def joined(monkeypatch, **variables):
    monkeypatch.setattr(os, "environ", task(6, **variables))
    join_tasks()
    return [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")]


@pytest.mark.parametrize(
    ("hosts", "first"), [("gpu[07-09,12]", "gpu07"), ("big,gpu[1-3]", "big"), ("r[2,4]n[01-02]", "r2n01")]
)
def test_tasks_on_several_nodes_meet_at_the_first(monkeypatch, hosts, first):
    step = {"STEP_NUM_TASKS": 9, "STEP_TASKS_PER_NODE": "2(x2),4,1", "NODEID": 2, "LOCALID": 2}
    assert joined(monkeypatch, STEP_NODELIST=hosts, **step) == ["6", "9", "2", "4", first]


def test_a_task_with_a_gpu_of_its_own_takes_the_first_that_it_sees(monkeypatch):
    assert joined(monkeypatch, GPUS_PER_TASK=1)[2] == "0"


def test_an_interactive_shell_waits_for_no_other_task(monkeypatch):
    assert joined(monkeypatch, PTY_PORT=1) == [None] * 5


@pytest.fixture
def queue(monkeypatch):
    """The file that squeue prints. Nothing runs by itself, and every call is added to `calls`."""
    here = Path.cwd()
    scripts = {
        "sbatch": "cp \"$1\" script; echo '41 PENDING' > queue; echo Submitted batch job 41",
        "squeue": "cat queue",
        **dict.fromkeys(["srun", "scancel", "scontrol"], ""),
    }
    (here / "bin").mkdir()
    for name, body in scripts.items():
        (here / "bin" / name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls\n{body}\n')
        (here / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{here / 'bin'}:{os.environ['PATH']}")
    return here / "queue"


def calls(name):
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    return [line for line in lines if line.startswith(name)]


def submitted(*arguments):
    command = Command(*SLURM, *arguments)
    return command.until(lambda: "Submitted" in command.output)


def enter(queue, state):
    queue.with_name("draft").write_text(f"41 {state}\n")
    queue.with_name("draft").replace(queue)


def test_ctrl_c_leaves_jobs_queued_and_resume_follows_them(queue):
    command = submitted()
    os.killpg(command.pid, signal.SIGINT)
    assert "scancel 41" in command.wait(75).output
    assert not Path("sweep/run/result.json").exists()
    command = Command("resume=sweep")
    command.until(lambda: "not submitted again" in command.output)
    enter(queue, "CANCELLED")
    command.wait(75)
    assert (len(calls("sbatch")), calls("scancel"), result("sweep/run")["status"]) == (1, [], "interrupted")


def main():
    """The command line, with a scheduler that stops each job once it has been submitted."""
    import framework.run

    def run(scheduler):
        scheduler.advance()
        scheduler.stop(scheduler.running["run"])
        while scheduler.busy:
            scheduler.advance()

    SweepScheduler.run = run
    return framework.run.main()


def test_stopping_one_job_cancels_it_and_does_not_submit_it_again(queue):
    command = Command(*SLURM, "sweep.retries=1", module=__name__).until(lambda: calls("scancel"))
    enter(queue, "CANCELLED")
    command.wait(75)
    assert (set(calls("scancel")), len(calls("sbatch"))) == ({"scancel --quiet 41"}, 1)


def test_a_job_that_slurm_killed_has_failed(queue):
    command = submitted()
    enter(queue, "OUT_OF_MEMORY")
    command.wait(1)
    assert "OUT_OF_MEMORY" in result("sweep/run")["reason"]


@pytest.mark.parametrize(
    ("name", "state", "requeues"),
    [("SIGUSR2", "RUNNING", ["scontrol requeue 41"]), ("SIGTERM", "COMPLETING", [])],
    ids=["out of time", "cancelled, or requeued by Slurm"],
)
def test_a_job_requeues_itself_only_while_it_is_running(queue, name, state, requeues):
    order(name)
    waiting = submitted()
    enter(queue, state)
    job = [sys.executable, "-m", "submitit.core._submit", Path("sweep/.submitit/%j").absolute()]
    subprocess.run(job, env=os.environ | {"SLURM_JOB_ID": "41", "SUBMITIT_EXECUTOR": "slurm"}, timeout=120)
    assert (starts(), result("sweep/run")["status"], calls("scontrol")) == (1, "interrupted", requeues)
    looks = len(calls("squeue"))
    waiting.until(lambda: len(calls("squeue")) > looks + 1)  # it has seen the result, and still waits
    enter(queue, "CANCELLED")
    waiting.wait(75)


def test_values_stay_text_in_the_batch_script(queue):
    command = submitted("hydra.launcher.comment='a b; $(touch x)'", "task.score='$(touch y)'")
    enter(queue, "CANCELLED")
    command.wait(75)
    assert [line for line in Path("script").read_text().splitlines() if "touch" in line] == [
        "#SBATCH --comment='a b; $(touch x)'"
    ]


@pytest.mark.parametrize(
    ("line", "complaint"), [("hydra.launcher.comment='a\nb'", "line break"), ("hydra.sweep.dir=5%x", "pattern")]
)
def test_values_that_cannot_stay_text_are_refused(queue, line, complaint):
    assert complaint in cli(*SLURM, line, status=2)
    assert not calls("sbatch")


def test_a_warning_as_long_as_the_allocation_is_refused(queue):
    assert "no time to train" in cli(*SLURM, "hydra.launcher.timeout_min=2", status=2)
