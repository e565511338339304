"""Directories that an earlier release wrote must still open. Never regenerate them: add a folder for a new format.

In format-1, `run` is two FSDP ranks interrupted at step 13 of 20. `sweep` has one finished job and one interrupted
at step 12. Both were started with OPTIONS, and their environment.json was cut down to what describes no machine.
"""

import shutil
from pathlib import Path

import pytest
import torch.nn.functional as F

from framework.experiments.digits.digits import MLP, dataset
from tests.jobs import assert_weights, result, rows, weights
from tests.processes import cli
from tests.report.folders import Page, summary

OPTIONS = ("model.width=4", "duration=20", "log.every=5", "evaluate.every=10", "scheduler=cosine_warmup")
FINISHED, INTERRUPTED = "sweep/optimizer.lr-0.01", "sweep/optimizer.lr-0.03"
ROUNDING = 1e-5  # between processors


@pytest.fixture(autouse=True)
def copies(in_own_directory):
    shutil.copytree(Path(__file__).with_name("fixtures") / "format-1", ".", dirs_exist_ok=True)


def test_they_are_reported():
    output = cli("run", "sweep", module="framework.report.__main__")
    assert "3 runs: " in output and "1 completed" in output and "2 interrupted" in output
    (stored,) = rows("run", "val/loss")
    assert Page("report.html").curve("val/loss", "run") == [(10, pytest.approx(stored["val/loss"], abs=1e-4))]


def test_sharded_weights_evaluate_to_the_stored_score():
    cli("mode=evaluate", "source=run", "hydra.run.dir=scores")
    assert result("scores")["metrics"]["val/loss"] == pytest.approx(result("run")["best"]["value"], abs=ROUNDING)


def test_exported_weights_give_the_stored_score_in_plain_pytorch():
    model, (images, labels) = MLP(width=4).eval(), dataset("val").tensors
    model.load_state_dict(weights(FINISHED))
    loss = F.cross_entropy(model(images), labels).item()
    assert loss == pytest.approx(result(FINISHED)["metrics"]["val/loss"], abs=ROUNDING)


def test_the_run_goes_on_to_where_a_new_one_ends():
    assert "Continuing from step 13" in cli("resume=run", "device=cpu")
    cli(*OPTIONS, "ranks=2", "parallel=fsdp", "device=cpu", "hydra.run.dir=new")
    assert_weights("run", "new", ROUNDING)
    assert rows("run") == [pytest.approx(row, abs=ROUNDING) for row in rows("new")]


def test_the_sweep_finishes_only_what_is_left():
    before = result(FINISHED)
    cli("resume=sweep", "device=cpu")
    assert result(FINISHED) == before and "Continuing from step 12" in Path(INTERRUPTED, "run.log").read_text()
    assert [row["status"] for row in summary("sweep")] == ["completed"] * 2
    cli(*OPTIONS, "optimizer.lr=0.03", "device=cpu", "hydra.run.dir=new")
    assert_weights(INTERRUPTED, "new", ROUNDING)
