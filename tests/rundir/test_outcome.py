"""A run directory's answer to how the run ended."""

from pathlib import Path

import pytest

from framework.rundir import directory
from framework.rundir.directory import RunDir
from framework.rundir.result import Result

ROWS = '{"step": 2, "val/loss": 0.5}\n{"step": 4, "train/loss": 1.5}\n'


@pytest.fixture
def run():
    """A run that has logged two rows, and has written no result."""
    run = RunDir(Path("run"))
    run.path.mkdir()
    run.metrics.path.write_text(ROWS)
    return run


def test_a_run_without_a_result_is_pending_running_or_killed(run):
    assert RunDir(Path("elsewhere")).outcome().status == "pending"
    with run.locked():
        assert run.outcome() == Result(run.path, "running", 4, {"val/loss": 0.5, "train/loss": 1.5})
    run.metrics.path.write_text(ROWS + "damage\n" + ROWS)
    assert (run.outcome().status, run.outcome().step) == ("killed", 4)


def test_an_ending_is_stored_and_logged_once(run):
    for _ in range(2):
        assert run.record_ending("failed", "it broke", "a traceback\n") == Result(
            run.path, "failed", 4, reason="it broke"
        )
    assert run.read_result() == run.outcome() == Result(run.path, "failed", 4, reason="it broke")
    assert run.log.read_text().count("ERROR it broke\na traceback\n") == 1


@pytest.mark.parametrize(
    ("stored", "unless", "expected"),
    [
        ("completed", [], ("completed", "its own")),
        ("stopped", [], ("stopped", "its own")),
        ("interrupted", ["interrupted"], ("interrupted", "its own")),
        ("interrupted", ["failed"], ("failed", "it was killed")),
        ("failed", [], ("failed", "it was killed")),
    ],
)
def test_a_runs_own_result_stands_if_it_is_finished_or_fits_what_was_seen(run, stored, unless, expected):
    run.write_result(Result(run.path, stored, 3, reason="its own"))
    result = run.record_ending("failed", "it was killed", unless=unless)
    assert (result.status, result.reason, result.step) == (*expected, 3)
    assert run.read_result() == result


def test_a_damaged_result_is_kept_and_counts_as_a_failure(run):
    run.result.write_text("{")
    assert run.outcome().status == "damaged"
    result = run.record_ending("interrupted", "SIGTERM")
    assert (result.status, "Delete it" in result.reason, run.result.read_text()) == ("failed", True, "{")


def test_nothing_is_stored_while_another_start_holds_the_directory(run, monkeypatch):
    monkeypatch.setattr(directory, "_LOCK_WAIT", 0)
    with run.locked():
        assert run.record_ending("failed", "it is in use").reason == "it is in use"
    assert not run.result.exists() and not run.log.exists()


def test_recent_values_come_from_the_end_of_the_metrics(run):
    rows = "".join(f'{{"step": {step}, "train/loss": {step}}}\n' for step in range(5, 5000))
    run.metrics.path.write_text(ROWS + rows + '{"step": 5000, "tr')
    assert run.metrics.recent_values() == {"step": 4999, "train/loss": 4999}
    assert RunDir(Path("elsewhere")).metrics.recent_values() == {}
