"""The scheduler's decisions, with a launcher that starts no process."""

from pathlib import Path

import pytest

from framework import RunError
from framework.config.job import Job
from framework.distributed.signals import interruption
from framework.rundir.result import Result
from framework.sweep.scheduler import SweepProgress, SweepScheduler


class FakeLauncher:
    """Each poll ends the jobs that were asked to stop, or else the oldest one.

    `statuses` lists, by job, how its starts end. Any other start completes or pauses.
    """

    def __init__(self, slots=1, detaches=False, **statuses):
        self.slots = slots
        self.detaches = detaches
        self.statuses = statuses
        self.running = []
        self.started = []
        self.stopped = []
        self.stopping = []

    def start(self, waiting):
        jobs = list(waiting)[: self.slots - len(self.running)]
        self.running += jobs
        self.started += [job.directory.name for job in jobs]
        return jobs

    def poll(self):
        ended = self.stopping or self.running[:1]
        results = [self.result_of(job) for job in ended]
        self.running = [job for job in self.running if job not in ended]
        self.stopping = []
        return results

    def result_of(self, job):
        if scripted := self.statuses.get(job.directory.name):
            return Result(job.directory, scripted.pop(0), reason="as scripted")
        if job in self.stopping:
            return Result(job.directory, "interrupted", reason="SIGUSR1")
        if job.pause_at is not None:
            return Result(job.directory, "interrupted", job.pause_at, reason="paused")
        return Result(job.directory, "completed")

    def stop(self, jobs):
        self.stopping += jobs
        self.stopped += [job.directory.name for job in jobs]

    def detach(self):
        return self.detaches


@pytest.fixture(autouse=True)
def no_signal_yet(monkeypatch):
    monkeypatch.setattr(interruption, "reason", None)


def schedule(launcher, names, pause_at=None, **options):
    scheduler = SweepScheduler(launcher, SweepProgress(), **options)
    jobs = {name: Job({}, directory=Path(name)) for name in names}
    for job in jobs.values():
        scheduler.submit(job, pause_at)
    return scheduler, jobs


def statuses(scheduler):
    return {name: result.status for name, result in scheduler.results.items()}


def test_jobs_start_in_order_as_slots_come_free(capsys):
    launcher = FakeLauncher(slots=2, b=["failed"])
    scheduler, _ = schedule(launcher, "abc")
    assert [result.directory.name for result in scheduler.advance()] == ["a"]
    assert launcher.started == ["a", "b"]
    scheduler.run()
    assert statuses(scheduler) == {"a": "completed", "b": "failed", "c": "completed"}
    assert capsys.readouterr().out.splitlines() == [
        "[1/3] a completed",
        "[2/3] b failed: as scripted (see b/run.log)",
        "[3/3] c completed",
    ]


def test_a_failed_job_is_retried_first_and_only_as_often_as_allowed(capsys):
    launcher = FakeLauncher(a=["failed"] * 9, b=["failed"], c=["interrupted"])
    scheduler, _ = schedule(launcher, "abc", retries=2)
    assert scheduler.advance() == []
    scheduler.run()
    assert launcher.started == list("aaabbc")
    assert statuses(scheduler) == {"a": "failed", "b": "completed", "c": "interrupted"}
    assert capsys.readouterr().out.count("trying again") == 3


def test_fail_fast_waits_for_the_last_retry_and_then_stops_the_rest():
    launcher = FakeLauncher(slots=2, a=["failed", "failed"])
    scheduler, _ = schedule(launcher, "abcd", retries=1, fail_fast=True)
    scheduler.run()
    assert (launcher.started, launcher.stopped) == (list("abac"), ["c"])
    assert statuses(scheduler) == {"a": "failed", "b": "completed", "c": "interrupted"}


def test_a_signal_stops_the_running_jobs_and_nothing_starts_or_is_retried(capsys):
    launcher = FakeLauncher(slots=3, c=["failed"])
    scheduler, _ = schedule(launcher, "abcd", retries=1)
    scheduler.advance()
    interruption.reason = "SIGTERM"
    scheduler.run()
    assert (launcher.started, launcher.stopped) == (list("abc"), list("bc"))
    assert statuses(scheduler) == {"a": "completed", "b": "interrupted", "c": "failed"}
    output = capsys.readouterr().out
    assert "the 2 running will save" in output and "trying again" not in output


def test_a_signal_leaves_the_jobs_to_a_launcher_that_keeps_them():
    launcher = FakeLauncher(slots=2, detaches=True)
    scheduler, _ = schedule(launcher, "abc")
    scheduler.advance()
    interruption.reason = "SIGINT"
    scheduler.run()
    assert (launcher.started, launcher.stopped, list(scheduler.running)) == (list("ab"), [], ["b"])


def test_stopping_a_job_leaves_the_others_going_and_it_can_be_submitted_again():
    launcher = FakeLauncher(slots=3)
    scheduler, jobs = schedule(launcher, "abcde", retries=1, fail_fast=True)
    scheduler.advance()
    scheduler.stop(jobs["c"])
    scheduler.stop(jobs["d"])  # It has not started.
    scheduler.run()
    assert (launcher.started, launcher.stopped) == (list("abce"), ["c"])
    assert statuses(scheduler) == {"a": "completed", "b": "completed", "c": "interrupted", "e": "completed"}
    scheduler.submit(jobs["c"])
    scheduler.run()
    assert scheduler.results["c"].finished


def test_a_job_that_fails_as_it_is_stopped_is_not_retried():
    launcher = FakeLauncher(slots=2, b=["failed"])
    scheduler, jobs = schedule(launcher, "ab", retries=1)
    scheduler.advance()
    scheduler.stop(jobs["b"])
    scheduler.run()
    assert (launcher.started, statuses(scheduler)["b"]) == (list("ab"), "failed")


def test_a_launchers_refusal_to_stop_a_job_reaches_the_caller():
    class Unstoppable(FakeLauncher):
        def stop(self, jobs):
            raise RunError("cannot stop a job")

    scheduler, jobs = schedule(Unstoppable(slots=2), "ab")
    scheduler.advance()
    with pytest.raises(RunError, match="cannot stop"):
        scheduler.stop(jobs["b"])
    scheduler.run()
    assert scheduler.results["b"].finished


def test_a_pause_is_no_failure_and_the_job_can_go_on(capsys):
    launcher = FakeLauncher()
    scheduler, jobs = schedule(launcher, "ab", pause_at=4, retries=1, fail_fast=True)
    scheduler.run()
    assert launcher.started == list("ab")
    assert all(result.paused and result.step == 4 for result in scheduler.results.values())
    scheduler.submit(jobs["b"])
    scheduler.run()
    assert scheduler.results["a"].paused and scheduler.results["b"].finished
    assert capsys.readouterr().out.splitlines()[1:] == ["[2/2] b paused at step 4", "[3/3] b completed"]


def test_a_job_cannot_be_submitted_twice_at_once():
    scheduler, jobs = schedule(FakeLauncher(), "a")
    with pytest.raises(ValueError, match="already waiting or running"):
        scheduler.submit(jobs["a"])


def test_the_table_on_a_terminal_shows_each_running_jobs_latest_metrics(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    Path("second").mkdir()
    Path("second/metrics.jsonl").write_text('{"step": 70, "val/loss": 0.25}\n{"step": 77, "train/loss": 0.5}\n')
    progress = SweepProgress(table=True)
    scheduler = SweepScheduler(FakeLauncher(slots=2), progress)
    for name in ("first", "second", "third"):
        scheduler.submit(Job({}, directory=Path(name)))
    scheduler.advance()
    progress.close()
    output = capsys.readouterr().out
    row = next(line for line in output.splitlines() if "second" in line)
    assert row.split()[:4] == ["second", "77", "0.5", "0.25"]
    assert "1 running, 1 waiting, 1 completed" in output
