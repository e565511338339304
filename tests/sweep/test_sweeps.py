"""Grids and random search with the default launcher, from the command line."""

import csv
import json
import os
import signal
from pathlib import Path

import yaml

from tests.jobs import assert_weights, result
from tests.processes import Command, cli
from tests.toy import CONFIG, files, heal, logged_step, waiting, write_toy

SWEEP = ("-m", "experiment=toy", "hydra.sweep.dir=sweep")


def jobs(directory="sweep"):
    return sorted(path.name for path in Path(directory).iterdir() if path.is_dir() and not path.name.startswith("."))


def statuses(directory="sweep"):
    return {name: result(f"{directory}/{name}")["status"] for name in jobs(directory)}


def config(name):
    return yaml.safe_load(Path("sweep", name, "config.yaml").read_text())


def test_a_job_of_a_sweep_is_the_run_that_it_would_be_alone(toy):
    cli(*SWEEP, "optimizer=sgd,muon", "optimizer.momentum=0.9", "seed=0,1")
    assert jobs() == [f"optimizer-{kind}_seed-{seed}" for kind in ("muon", "sgd") for seed in (0, 1)]
    cli("experiment=toy", "optimizer=muon", "optimizer.momentum=0.9", "seed=1", "hydra.run.dir=alone")
    assert_weights("sweep/optimizer-muon_seed-1", "alone")
    assert len(list(csv.DictReader(Path("sweep/summary.csv").read_text().splitlines()))) == 4


def test_jobs_with_several_ranks_start_each_rank_once(toy):
    with (toy / "toy.py").open("a") as file:
        file.write("\ndef counted(**kwargs):\n    Path(f'built-{os.getpid()}').touch()\n    return Model(**kwargs)\n")
    cli(*SWEEP, "ranks=2", "seed=0,1", "model._target_=experiments.toy.toy.counted", "model.width=4")
    assert (jobs(), len(list(Path().glob("built-*")))) == (["seed-0", "seed-1"], 4)


def test_failures_are_reported_at_once_and_the_others_finish(toy):
    command = Command(*SWEEP, "task.fault=raise,exit,kill,wait", "sweep.jobs=4")
    command.until(lambda: command.output.count(" failed: ") == 3)
    assert "ValueError: the task broke" in command.output
    assert "killed by SIGKILL" in command.output
    heal()
    command.wait(1)
    assert list(statuses().values()) == ["failed", "failed", "failed", "completed"]
    assert "in misbehave" in Path("sweep/task.fault-raise/run.log").read_text()
    cli("resume=sweep")
    assert_weights("sweep/task.fault-raise", "sweep/task.fault-wait")


def test_retries_go_on_from_the_last_step_and_fail_fast_starts_no_more(toy):
    cli(*SWEEP, "task.fault=raise", "task.at=12", "sweep.retries=1")
    assert statuses() == {"run": "completed"}
    cli(
        "-m",
        "experiment=toy",
        "hydra.sweep.dir=fast",
        "task.fault=raise,none",
        "sweep.jobs=1",
        "sweep.fail_fast=true",
        status=1,
    )
    assert jobs("fast") == ["task.fault-raise"]


def test_an_interrupted_sweep_goes_on_and_can_gain_values(toy):
    arguments = (*SWEEP, "sweep.jobs=1", "task.fault=none,wait,later")
    command = Command(*arguments).until(waiting)
    os.kill(command.pid, signal.SIGTERM)
    command.until(lambda: "Stopping" in command.output)
    heal()
    command.wait(75)
    assert statuses() == {"task.fault-none": "completed", "task.fault-wait": "interrupted"}
    finished = files("sweep/task.fault-none")
    cli(*arguments, "seed=1,0")
    assert files("sweep/task.fault-none") == finished
    assert list(statuses().values()) == ["completed"] * 6
    assert "Continuing from step" in Path("sweep/task.fault-wait/run.log").read_text()
    assert_weights("sweep/task.fault-wait", "sweep/task.fault-none")
    everything = files("sweep")
    cli(*arguments, "seed=0,1")
    assert files("sweep") == everything


def test_a_sweep_killed_part_way_ends_as_one_never_interrupted(toy):
    arguments = (
        "-m",
        "experiment=toy",
        "seed=0,1,2,3,4",
        "duration=200",
        "checkpoint.every=20",
        "log.every=5",
        "sweep.jobs=2",
    )
    cli(*arguments, "hydra.sweep.dir=straight")
    command = Command(*arguments, "hydra.sweep.dir=sweep").until(lambda: logged_step("sweep/seed-2") > 50)
    os.kill(command.pid, signal.SIGKILL)
    command.wait(-signal.SIGKILL)
    cli(*arguments, "hydra.sweep.dir=sweep")
    for name in jobs("straight"):
        assert_weights(f"sweep/{name}", f"straight/{name}")


def test_changes_to_a_sweep_are_applied_or_refused(toy):
    cli(*SWEEP, "seed=0,1")
    assert "duration: 20 -> 25" in cli("resume=sweep", "duration=25")
    assert [result(f"sweep/{name}")["step"] for name in jobs()] == [25, 25]
    assert "model.width: 8 -> 4" in cli(*SWEEP, "seed=0,1", "duration=25", "model.width=4", status=2)
    assert "holds a sweep" in cli("experiment=toy", "hydra.run.dir=sweep", status=2)


def test_jobs_run_what_was_submitted_unless_asked_for_the_fix(toy):
    arguments = (*SWEEP, "sweep.jobs=1", "task.fault=wait,none")
    command = Command(*arguments).until(waiting)
    (toy / "toy.py").write_text((toy / "toy.py").read_text().replace("SCALE = 1.0", "SCALE = 0.0"))
    write_toy(CONFIG.replace("width: 8", "width: 2"), "elsewhere").joinpath("config.yaml").replace(toy / "config.yaml")
    heal()
    command.wait(0)
    assert_weights("sweep/task.fault-none", "sweep/task.fault-wait")
    assert [path.name for path in Path("sweep/.code").rglob("*") if path.is_file()] == ["toy.py"]
    assert "sweep.code=current" in cli("resume=sweep", "duration=21")
    assert result("sweep/task.fault-none")["metrics"]["val/loss"] > 0
    cli("resume=sweep", "duration=22", "sweep.code=current")
    assert result("sweep/task.fault-none")["metrics"]["val/loss"] == 0


def test_one_job_cannot_change_the_next(toy):
    cli(*SWEEP, "sweep.jobs=1", "task.fault=dtype,none", "task.at=20", "data.val=null")
    assert set(statuses().values()) == {"completed"}


def test_a_bad_job_is_refused_before_the_first_starts(toy):
    rates = ",".join("-1" if number == 39 else str(number) for number in range(50))
    assert "In the job optimizer.lr=-1" in cli(*SWEEP, f"optimizer.lr={rates}", status=2)
    assert "ends at 30 steps" in cli(*SWEEP, "scheduler=wsd", "scheduler.phases.warmup.duration=1,30", status=2)
    assert "at most 10,000 jobs" in cli(*SWEEP, "seed=range(1000000000000)", "trial=0,1", status=2)
    assert not Path("sweep").exists()


def test_awkward_values_get_distinct_safe_folders(toy):
    values = ["'../up'", "'a/b'", "'a-b'", "'A-b'", '"it\'s"', "[1,2]", "'=1+1'", "x" * 300, "x" * 301, "'é'", "'è'"]
    cli(*SWEEP, f"model.note={','.join(values)}", "duration=1")
    assert len({name.lower() for name in jobs()}) == len(values)
    assert all(name.isascii() and len(name) < 120 and not set(name) & set("/'\" =,") for name in jobs())
    assert {"../up", "it's", "é"} < {str(config(name)["model"]["note"]) for name in jobs()}


def test_values_can_be_paired_and_experiments_swept(toy):
    write_toy("defaults: [toy]\nmodel: {width: 3}", "thin")
    paired = "sweep.paired=[optimizer.lr,data.batch_size]"
    cli(
        "-m",
        "hydra.sweep.dir=sweep",
        "experiment=toy,thin",
        "optimizer.lr=1,2",
        "data.batch_size=3,4",
        paired,
        "duration=1",
    )
    found = {
        (each["model"]["width"], each["optimizer"]["lr"], each["data"]["batch_size"]) for each in map(config, jobs())
    }
    assert found == {(8, 1, 3), (8, 2, 4), (3, 1, 3), (3, 2, 4)}
    assert "equally many values" in cli("-m", "optimizer.lr=1,2", "data.batch_size=3,4,5", paired, status=2)


def test_samplers_draw_by_trial_and_not_by_seed(toy):
    samplers = [
        "optimizer.lr=${log_uniform:1e-4,1e-1}",
        "optimizer.weight_decay=${uniform:0,0.5}",
        "model.width=${stepped:2,8,3}",
    ]
    arguments = (*SWEEP, *samplers, "model.note=${choice:a,b}", "seed=0,1", "duration=1")
    cli(*arguments, "trial=range(2)")
    assert "4 already finished" in cli(*arguments, "trial=range(8)")
    drawn = {
        (each["trial"], each["optimizer"]["lr"], each["optimizer"]["weight_decay"], *list(each["model"].values())[1:])
        for each in map(config, jobs())
    }
    _, rates, decays, widths, notes = map(set, zip(*drawn))
    assert len(drawn) == len(rates) == len(decays) == 8
    assert 1e-4 <= min(rates) < 3e-3 < max(rates) <= 1e-1
    assert max(decays) <= 0.5
    assert (widths, notes) == ({2, 5, 8}, {"a", "b"})


def test_a_dry_run_shows_each_job_and_writes_nothing(toy):
    output = cli(
        *SWEEP,
        "dry_run=true",
        "data.batch_size=6,12",
        "ranks=2",
        "accumulation.steps=3",
        "duration=2epochs",
        "scheduler=wsd",
    )
    assert "6 = 2 ranks × 3 microbatches × 1 example; 10 steps" in output
    assert "12 = 2 ranks × 3 microbatches × 2 examples; 6 steps" in output
    assert "Learning rate of data.batch_size=12" in output
    assert not Path("sweep").exists()


def test_jobs_share_the_cores(toy):
    cli(*SWEEP, "seed=0,1", "duration=1", "sweep.jobs=2")
    threads = [json.loads(Path("sweep", name, "environment.json").read_text())["threads"] for name in jobs()]
    assert threads == [max(1, len(os.sched_getaffinity(0)) // 2)] * 2
