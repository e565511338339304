"""A sweep's exit status and report when its jobs' folders are stale, damaged or unwritable."""

import os
import resource
import signal
from pathlib import Path

from tests.processes import Command, cli
from tests.report.folders import summary
from tests.toy import heal, waiting

SWEEP = ("-m", "experiment=toy", "sweep.jobs=1", "hydra.sweep.dir=sweep")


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
