"""Whatever a stored file holds, its reader returns or explains, quickly and in little memory."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from framework import ConfigError, Loss, Max, RunError
from framework.checkpoint import manifest
from framework.checkpoint.reader import Checkpoint
from framework.core.errors import DamagedFileError
from framework.report import conclude
from framework.rundir.directory import RunDir
from framework.rundir.mailbox import Mailbox
from framework.rundir.result import Result
from framework.rundir.sweep import SweepFile, score
from framework.terminal.console import summary
from tests.engine.test_checkpoints import resign
from tests.jobs import InterruptAt, classifying
from tests.properties.fuzz import mutations, read_all, spoil
from tests.report.folders import write_sweep

SAVED = Path("run/checkpoints/step-000002")
short = partial(classifying, duration=2, checkpoint_keep=1, evaluate_every="100%")


@pytest.fixture
def draw():
    return random.Random(0)


@pytest.mark.parametrize("name", ["manifest.json", "rank-0.json"])
def test_a_spoilt_checkpoint_is_never_accepted(name, draw):
    short().run()
    outcomes = read_all(spoil(SAVED / name, draw, 40), partial(manifest.verify, SAVED), [str(SAVED)])
    assert not outcomes["read"] and outcomes["refused"] > 50


@pytest.mark.parametrize(("name", "count"), [("manifest.json", 60), ("rank-0.json", 150)])
def test_a_hostile_checkpoint_with_valid_checksums_is_restored_or_refused(name, count, draw):
    def signed():
        for content in mutations(json.loads((SAVED / name).read_text()), draw, count):
            if name == "manifest.json":
                content.pop("crc32", None)
                (SAVED / name).write_text(manifest.render(content))
            else:
                (SAVED / name).write_text(json.dumps(content))
                resign(SAVED)
            yield content

    short().run()  # a finished run restores all its state before it finds that nothing is left to do
    outcomes = read_all(signed(), short().run, [str(SAVED), "within a run", "when the run was saved", "in stage"])
    assert outcomes["refused"] > count / 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part["shards"].update({"model/0.weight": [[4, 8], [0, 0]]}), "lies outside"),
        (lambda part: part["shards"].update({"model/0.weight": [[10**9, 10**9], [0, 0]]}), "do not make up"),
        (lambda part: part.update(own={"tuple": [{"tensor": ["model/0.weight", True, False]}] * 1000}), "used twice"),
    ],
    ids=["uninitialised memory", "a huge tensor", "many copies"],
)
def test_a_checkpoint_cannot_ask_for_more_than_it_holds(change, message):
    short().run()
    part = json.loads((SAVED / "rank-0.json").read_text())
    change(part)
    (SAVED / "rank-0.json").write_text(json.dumps(part))
    resign(SAVED)
    with pytest.raises(DamagedFileError, match=message):
        Checkpoint(SAVED, torch.device("cpu")).own(0)


def test_a_moment_of_another_size_never_reaches_the_optimizer():
    short().run()
    part = SAVED / "rank-0.json"
    part.write_text(part.read_text().replace('"optimizer/0.weight/exp_avg"', '"optimizer/4.bias/exp_avg"'))
    resign(SAVED)
    with pytest.raises(DamagedFileError, match=r"exp_avg does not fit 0\.weight"):
        short(duration=4).run()


def test_numpys_numbers_are_not_taken_for_damage():
    def task(model, batch):
        return Loss(model(batch[0]).square().sum(), np.int64(len(batch[0])), {"top": Max(np.float32(0.5))})

    short(task=task, duration=4, log_every=2, callbacks=[InterruptAt(3)]).run()
    short(task=task, duration=4, log_every=2).run()
    assert RunDir(Path("run")).read_result().metrics["val/top"] == 0.5


def test_control_requests(draw):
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


def test_the_journal_of_changes(draw):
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


def test_the_result(draw):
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


def test_the_list_of_jobs(draw):
    def read():
        jobs = SweepFile.read(sweep).jobs
        assert all((sweep / job.name).resolve().parent == sweep.resolve() for job in jobs)
        assert len({job.name for job in jobs}) == len(jobs)
        if jobs:
            conclude(sweep, write=False)

    sweep = write_sweep("sweep", [({"lr": 1}, {"loss": 0.5}), ({"lr": 2}, None)])
    outcomes = read_all(spoil(sweep / "sweep.json", draw, 120), read, ["sweep"])
    assert outcomes["refused"] > 50 and outcomes["read"] > 10
