"""The short form of `python -m tests.campaign`, and proof that it would notice a fault."""

import itertools
import tempfile
from dataclasses import replace

import pytest

from framework.engine.checkpoint_parts import ModelPart
from framework.launch.failure import Failure
from tests.campaign.__main__ import reports
from tests.campaign.cases import Fault, draw_case


@pytest.fixture(autouse=True)
def kept_runs_go_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def play(layout, levels, faults):
    """The first case of this layout with these kinds of process: with its first few faults, or with others."""
    cases = (draw_case(0, number) for number in itertools.count())
    case = next(each for each in cases if (each.layout, each.levels) == (layout, levels) and each.config["ranks"] < 3)
    case = replace(case, faults=case.faults[:faults] if isinstance(faults, int) else faults)
    (report,) = reports(iter([case]), faults=1000, jobs=1)
    return report


@pytest.mark.parametrize(
    ("layout", "levels", "faults"),
    [("ddp", ["parent", "worker"], 6), ("ddp", ["parent", "rank"], 4), ("ddp", ["parent", "job"], 3)],
    ids=["workers", "ranks", "a sweep"],
)
def test_random_faults_leave_no_trace(layout, levels, faults):
    hits = []
    for _ in range(4):  # a fault misses when the continued run ends before its moment comes
        report = play(layout, levels, faults)
        assert report.problem is None, "\n".join([*report.story, report.problem])
        if len(hits := hits + report.hits) >= 2:
            return
    pytest.fail(f"Only these faults landed: {hits}")


def test_it_notices_state_that_is_not_restored(monkeypatch):
    monkeypatch.setattr(ModelPart, "load_state_dict", lambda part, state: None)
    report = play("ddp", ["parent"], [Fault("SIGTERM", "parent", "training", 0.3, 0, False, 0)])
    assert "differs from the undisturbed run in" in report.problem and "metrics.jsonl" in report.problem


def test_it_notices_a_wrong_exit_0(monkeypatch):
    monkeypatch.setattr(Failure, "exit_status", 0)
    report = play("ddp", ["parent"], [Fault("full disk", "parent", "training", 0.1, 0, False, 0)])
    assert "exit status 0" in report.story and "disk/disturbed is " in report.problem
