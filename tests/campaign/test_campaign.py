"""The short form of `python -m tests.campaign`, and proof that it would notice a fault."""

from dataclasses import replace

import pytest

from framework.engine import state
from framework.launch.failures import Failure
from tests.campaign.__main__ import reports
from tests.campaign.cases import Fault, draw_case

ONE_PROCESS = draw_case(0, 0)


def play(*cases):
    return list(reports(iter(cases), faults=1000, jobs=1))


@pytest.mark.parametrize(("seed", "number"), [(0, 0), (1, 3), (1, 8)])
def test_random_faults_leave_no_trace(seed, number):
    (report,) = play(draw_case(seed, number))
    assert report.problem is None, "\n".join([*report.story, report.problem])
    assert len(report.hits) >= 3


def test_it_notices_state_that_is_not_restored(monkeypatch):
    monkeypatch.setattr(state, "restore_learning", lambda run, saved: None)
    (report,) = play(replace(ONE_PROCESS, faults=[Fault("SIGTERM", "parent", "training", 0.5, 0, False, 0)]))
    assert "differs from the undisturbed run in: metrics.csv, metrics.jsonl" in report.problem


def test_it_notices_a_wrong_exit_0(monkeypatch):
    monkeypatch.setattr(Failure, "exit_status", 0)
    (report,) = play(replace(ONE_PROCESS, faults=[Fault("full disk", "parent", "startup", 0.9, 0, False, 0)]))
    assert "disturbed" in report.problem
