"""A directory is a run's identity."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.jobs import assert_weights, result, rows, saved_steps
from tests.processes import Command, cli
from tests.toy import files, heal, waiting

RUN = ("experiment=toy", "hydra.run.dir=run")


def test_the_default_job_learns_without_a_warning_or_a_needless_import():
    script = "import sys, runpy\ntry: runpy.run_module('framework.run', run_name='__main__')\n"
    script += "finally: print(sorted({'wandb', 'torch._dynamo', 'plotly'} & set(sys.modules)))"
    done = subprocess.run(
        [sys.executable, "-c", script, "optimizer=adamw", "scheduler=cosine_warmup"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, done.stdout.splitlines()[-1]) == (0, "", "[]")
    (directory,) = Path("outputs/digits").iterdir()
    assert result(directory)["metrics"]["val/accuracy"] >= 0.97
    expected = {
        "config.yaml",
        "environment.json",
        "metrics.jsonl",
        "result.json",
        "run.log",
        "checkpoints",
        "weights",
        "tensorboard",
    }
    assert {path.name for path in directory.iterdir()} - {".lock"} == expected


def test_help_loads_no_torch():
    script = "import sys, framework.run\nframework.run.main()\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "--help"], check=True, capture_output=True)


def test_a_finished_run_prints_its_result_and_changes_nothing(toy):
    cli(*RUN)
    before = files("run")
    assert "Completed at step 20" in cli(*RUN)
    assert "ranks: 1 -> 2" in cli("resume=run", "ranks=2")
    assert "optimizer.lr: 0.01 -> 0.5" in cli(*RUN, "optimizer.lr=0.5", status=2)
    assert "model.width: 8 -> 9" in cli(*RUN, "model.width=9", "duration=30", status=2)
    assert "data.train.count: 30 -> 31" in cli("resume=run", "data.train.count=31", "duration=30", status=2)
    assert "ends before step 20" in cli(*RUN, "duration=10", status=2)
    assert files("run") == before


def test_a_new_rate_and_duration_are_shown_and_applied(toy):
    cli(*RUN)
    output = cli("resume=run", "duration=30", "optimizer.lr=0.5", "tracker=csv")
    assert "duration: 20 -> 30" in output
    assert "optimizer.lr: 0.01 -> 0.5" in output
    assert [(row["step"], row["lr"]) for row in rows(having="lr")] == [(20, 0.01), (30, 0.5)]
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["duration"], list(config["tracker"])) == (30, ["csv"])


def test_a_moved_run_resumes_from_its_stored_config(toy):
    cli("experiment=toy", "hydra.run.dir=straight", "scheduler=wsd")
    cli(*RUN, "scheduler=wsd", "time_limit=0.001s", status=75)
    assert (result()["status"], result()["reason"]) == ("interrupted", "time_limit")
    shutil.move("run", "moved")
    (toy / "config.yaml").write_text("broken: [")
    cli("resume=moved", "time_limit=null")
    assert_weights("moved", "straight")


def test_a_run_can_go_on_from_an_earlier_checkpoint(toy):
    cli(*RUN, "checkpoint.every=5", "checkpoint.keep=null", "log.every=5")
    cli("resume=run/checkpoints/step-000010", "optimizer.lr=0.5")
    assert [row["lr"] for row in rows(having="lr")] == [0.01, 0.01, 0.5, 0.5]
    assert saved_steps() == [5, 10, 15, 20]
    assert Path("run/checkpoints/abandoned-step-000020").is_dir()


def test_evaluating_predicting_and_training_from_a_source():
    cli("duration=40", "hydra.run.dir=run", "model.width=16")
    before, trained = files("run"), result()
    assert "the best checkpoint (step 40) of run" in cli(
        "mode=evaluate", "source=run", "hydra.run.dir=scored", "ranks=2"
    )
    assert result("scored")["metrics"] == pytest.approx(
        {key: trained["metrics"][key] for key in ("val/loss", "val/accuracy")}
    )
    cli("mode=predict", "source=run", "hydra.run.dir=predicted")
    from framework.experiments.digits.digits import dataset

    scores = load_file("predicted/predictions/predictions.safetensors")["outputs"]
    assert (scores.argmax(1) == dataset("val").tensors[1]).double().mean().item() == trained["metrics"]["val/accuracy"]
    cli("source=run", "duration=1", "optimizer.lr=0", "hydra.run.dir=further")
    assert_weights("further", "run")
    assert "cannot change" in cli("resume=run", "mode=evaluate", status=2)
    assert files("run") == before


def test_two_starts_get_two_directories_and_a_live_one_is_refused(toy):
    starts = [Command("experiment=toy", "task.fault=wait", "hydra.run.dir=outputs/${now:%Y}") for _ in range(2)]
    starts[0].until(lambda: len(waiting()) == 2)
    first, _ = sorted(Path("outputs").iterdir())
    assert "is in use" in cli(f"resume={first}", status=2)
    heal()
    for start in starts:
        start.wait(0)


def test_someone_elses_files_are_not_overwritten(toy):
    Path("run/weights").mkdir(parents=True)
    assert "is not a run's" in cli(*RUN, status=2)


def test_the_environment_is_recorded(toy):
    cli(*RUN, env={"SLURM_JOB_ID": "17", "SLURM_JOB_PARTITION": "short"})
    cli("resume=run", "duration=21", "ranks=2", env={"LSB_JOBID": "18"})
    environment = json.loads(Path("run/environment.json").read_text())
    assert (environment["torch"], environment["ranks"], environment["step"]) == (torch.__version__, 2, 20)
    assert environment["packages"]["pytest"] == pytest.__version__
    assert environment["cluster"] == {"scheduler": "lsf", "LSB_JOBID": "18"}
    assert environment["earlier"][0]["cluster"]["SLURM_JOB_PARTITION"] == "short"
