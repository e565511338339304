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


def play(levels, faults):
    """Put the first DDP case that has these kinds of process, and saves by steps, through the faults."""
    cases = (draw_case(0, number) for number in itertools.count())
    case = next(each for each in cases if (each.layout, each.levels) == ("ddp", levels) and is_small_and_steady(each))
    if "worker" in levels:  # A stream's workers end with its epoch, so the first must outlast their faults.
        case.config["data"]["train"]["count"] = 158
    (report,) = reports(iter([replace(case, faults=faults)]), faults=1000, jobs=1)
    return report


def is_small_and_steady(case):
    return case.config["ranks"] < 3 and isinstance(case.config["checkpoint"]["every"], int)


def fault(kind, target, moment, share, damage=False):
    """A fault that strikes while the run is held at a moment of its work, so that no clock decides where it lands."""
    return Fault(kind, target, moment, share, delay=0, damage=damage, seed=0)


# Each list leaves the continued run enough work for its next fault. A full disk comes before the first checkpoint,
# whose removal would make room. A fault that a parent must pass on comes last, because its children run on meanwhile.
@pytest.mark.parametrize(
    ("levels", "faults"),
    [
        (
            ["parent", "worker"],
            [
                fault("full disk", "disk", "training", 0.02),
                fault("SIGTERM", "worker", "training", 0.02),
                fault("SIGKILL", "worker", "training", 0.02),
                fault("SIGKILL", "group", "save", 0.1),
                fault("SIGTERM", "parent", "evaluation", 0.1, damage=True),
                fault("SIGKILL", "parent", "export", 0.3),
            ],
        ),
        (
            ["parent", "rank"],
            [
                fault("full disk", "disk", "training", 0.02),
                fault("SIGTERM", "rank", "training", 0.15, damage=True),
                fault("SIGTERM", "group", "startup", 0.4),
                fault("SIGKILL", "parent", "save", 0.05),
            ],
        ),
        (
            ["parent", "job"],
            [
                fault("SIGTERM", "group", "training", 0.12),
                fault("SIGKILL", "job", "evaluation", 0.05),
                fault("SIGKILL", "group", "training", 0.04),
            ],
        ),
    ],
    ids=["workers", "ranks", "a sweep"],
)
def test_faults_leave_no_trace(levels, faults):
    report = play(levels, faults)
    assert report.problem is None, "\n".join([*report.story, report.problem])
    expected = []
    for each in faults:
        expected.append((each.kind if each.target == "disk" else f"{each.kind} to {each.target}", each.moment))
        if each.damage:
            expected.append(("damaged checkpoint", "between starts"))
    # Without the right to mount, a size limit stands in for a full disk.
    assert [(kind.replace("size limit", "full disk"), moment) for kind, moment in report.hits] == expected


def test_it_notices_state_that_is_not_restored(monkeypatch):
    monkeypatch.setattr(ModelPart, "load_state_dict", lambda part, state: None)
    report = play(["parent"], [fault("SIGTERM", "parent", "training", 0.3)])
    assert "differs from the undisturbed run in" in report.problem and "metrics.jsonl" in report.problem


def test_it_notices_a_wrong_exit_0(monkeypatch):
    monkeypatch.setattr(Failure, "exit_status", 0)
    report = play(["parent"], [fault("full disk", "disk", "training", 0.02)])
    assert "exit status 0" in report.story and "disk/disturbed is " in report.problem
