"""Whatever a file of a run or a sweep holds, its reader returns or explains, quickly and in little memory."""

import json
import random
from functools import partial
from pathlib import Path

import pytest

from framework import ConfigError, RunError
from framework.report import conclude
from framework.rundir.directory import RunDir
from framework.rundir.mailbox import Mailbox
from framework.rundir.result import Result
from framework.rundir.sweep import SweepFile, score
from framework.terminal.console import summary
from tests.fuzz import read_all, spoil
from tests.jobs import InterruptAt, classifying
from tests.report.folders import write_sweep

short = partial(classifying, duration=2, checkpoint_keep=1, evaluate_every="100%")


@pytest.fixture
def draw():
    return random.Random(0)


def test_a_malformed_control_request_is_answered_with_an_error(draw):
    def receive():
        requests = mailbox.receive()
        assert not mailbox.waiting()
        if reply := mailbox.take_reply(name):
            raise RunError(reply["error"])
        assert all(set(each["do"]) <= {"save", "stop"} and isinstance(each["set"], dict) for each in requests)

    Path("run").mkdir()
    mailbox = Mailbox(Path("run"))
    name = mailbox.send({"lr_scale": 0.5, "betas": [0.9, 0.99]}, ["save", "stop"])
    path = mailbox.folder / f"{name}.request"

    def inputs():
        for each in spoil(path, draw, 60):
            yield each
            if not path.exists():
                path.touch()

    outcomes = read_all(inputs(), receive, [name])
    assert outcomes["refused"] > 30 and outcomes["read"] > 10


def test_a_malformed_journal_of_changes_is_followed_or_refused(draw):
    def run():
        Path("run/result.json").unlink(missing_ok=True)
        job().run()

    job = partial(classifying, duration=3, data={"val": None}, callbacks=[InterruptAt(1)])
    job().run()
    job = partial(job, callbacks=[])
    journal = Path("run/changes.jsonl")
    journal.write_text(json.dumps({"step": 0, "set": {"betas": [0.5, 0.9], "duration": 3}, "do": [], "id": "a"}))
    outcomes = read_all(spoil(journal, draw, 30), run, [str(journal)])
    assert outcomes["refused"] > 10 and outcomes["read"] > 5


def test_a_malformed_result_is_shown_or_refused(draw):
    def show():
        result = RunDir(Path("run")).read_result()
        summary(result), score(result, {}), result.exit_status

    short().run()
    outcomes = read_all(spoil(Path("run/result.json"), draw, 300), show, ["run/result.json"])
    assert outcomes["refused"] > 100 and outcomes["read"] > 30


def test_a_later_format_of_result_is_not_taken_for_damage():
    RunDir(Path()).write_result(Result(Path(), "completed", format=2))
    with pytest.raises(ConfigError, match="has format 2; this version reads format 1"):
        RunDir(Path()).read_result()


def test_a_malformed_list_of_jobs_is_refused_or_stays_inside_the_sweep(draw):
    def read():
        jobs = SweepFile.read(sweep).jobs
        assert all((sweep / job.name).resolve().parent == sweep.resolve() for job in jobs)
        assert len({job.name for job in jobs}) == len(jobs)
        if jobs:
            conclude(sweep, write=False)

    sweep = write_sweep("sweep", [({"lr": 1}, {"loss": 0.5}), ({"lr": 2}, None)])
    outcomes = read_all(spoil(sweep / "sweep.json", draw, 120), read, ["sweep"])
    assert outcomes["refused"] > 50 and outcomes["read"] > 10
