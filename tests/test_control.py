import json
import os
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from framework import Set
from framework.rundir.mailbox import Mailbox
from tests.engine.scripted_callbacks import at, calling, killed_at
from tests.jobs import assert_weights, classifying, result, rows, saved_steps
from tests.processes import FORK, Command, cli, on_ranks

control = partial(cli, module="framework.control")


@pytest.fixture
def live():
    """An endless run, in a process of its own."""
    slowly = calling("on_step_done", lambda event: time.sleep(0.01))
    runner = classifying(duration=10**6, log_every=1, evaluate_every=None, callbacks=[slowly], checkpoint_keep=None)
    process = FORK.Process(target=runner.run)
    process.start()
    while not (Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size):
        assert process.is_alive()
        time.sleep(0.01)
    yield process
    process.kill()
    process.join()


def step_in(output):
    return int(output.splitlines()[0].rstrip(".").split()[-1])


def test_each_command_confirms_the_step_at_which_it_acted(live):
    changed = step_in(control("run", "lr_scale=5e-1", "betas=[0.8,0.9]"))
    assert step_in(control("run", "save")) in saved_steps()
    assert "val/loss" in (output := control("run", "evaluate"))
    assert "lr_scale=0.5  betas=[0.8, 0.9]" in control("run", "status")
    refusal = control("run", "lr_scale=0.1", "eps=nan", "stop", status=2)
    assert "eps must be a number" in refusal
    stopped = step_in(control("run", "stop"))
    live.join(30)
    assert (result()["status"], result()["step"]) == ("stopped", stopped)
    assert [row["lr"] for row in rows(having="lr")] == [0.01] * changed + [0.005] * (stopped - changed)
    assert [row["step"] for row in rows(having="val/loss")] == [step_in(output), stopped]
    assert "No run is live" in control("run", "status", status=1)


def test_a_request_is_withdrawn_when_the_run_ends_first(live):
    os.kill(live.pid, signal.SIGSTOP)  # it holds its lock, but serves nothing
    command = Command("run", "lr_scale=2", module="framework.control").until(Mailbox(Path("run")).waiting)
    live.kill()
    assert "ended before it answered. Nothing was changed" in command.wait(1).output
    assert not Mailbox(Path("run")).waiting()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage:"),
        (["nowhere", "save"], "not a directory"),
        ([".", "sav"], "Did you mean save"),
        ([".", "eps=1", "eps=2"], "twice"),
    ],
)
def test_a_malformed_command_is_refused(arguments, message):
    assert message in control(*arguments, status=2)


def test_the_command_loads_no_torch():
    script = "import sys, framework.control; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def sending(requests):
    """Has rank 0 send each request, and outwait the pause between two looks at the mailbox."""

    def send(event):
        if event.rank == 0 and event.step in requests:
            Mailbox(event.run.directory).send(*requests[event.step])
            time.sleep(0.11)

    return calling("on_batch_ready", send)


REQUESTS = {4: ({"lr_scale": 3}, []), 6: ({"batch_size": 5, "duration": 14}, ["evaluate"])}


def job(directory, *callbacks):
    return classifying(directory, callbacks=callbacks, checkpoint_every=3, evaluate_every=None, log_every=1)


def test_a_request_reaches_all_ranks_at_one_step():
    script = {4: Set("lr_scale", 3, "test"), 6: [Set("batch_size", 5, "test"), Set("duration", 14, "test")]}

    def train():
        job("asked", sending(REQUESTS)).run()
        job("scripted", at("on_step_done", script)).run()

    on_ranks(3, train)
    assert_weights("asked", "scripted")


@pytest.mark.parametrize("step", [6, 8])
def test_a_resume_replays_the_changes_made_after_its_checkpoint(step):
    job("whole", sending(REQUESTS)).run()
    killed_at(step, partial(job, "killed", sending(REQUESTS)))
    assert saved_steps("killed")[-1] == {6: 3, 8: 6}[step]
    Mailbox(Path("killed")).receive()  # as the command withdraws a request that a dead run never took
    job("killed", sending({6: REQUESTS[6]} if step == 6 else {})).run()
    assert_weights("killed", "whole")
    assert rows("killed") == rows("whole")
    assert len(Path("killed/changes.jsonl").read_text().splitlines()) == 2


def junk(count):
    draw = random.Random(0)
    keys = [
        "lr_scale",
        "betas",
        "duration",
        "batch_size",
        "accumulation",
        "default.eps",
        "a.b.dropout",
        "",
        ".",
        "\ud800",
    ]
    values = [None, True, -1, 10**400, float("inf"), "x", "-5", "1e999", [], [None, 2], [[1], 2], {"a": 1}]
    whole = json.dumps({"set": {"lr_scale": -0.5}, "do": ["save"]}).encode()
    yield from (b"", b"[" * 60000, b" " * 70000, b'{"set": {"eps": %s}, "do": []}' % (b"[" * 900 + b"]" * 900))
    for _ in range(count):
        yield json.dumps({"set": {draw.choice(keys): draw.choice(values)}, "do": []}).encode()
        yield json.dumps({"set": draw.choice(values), "do": draw.choice(values)}).encode()
        yield whole[: draw.randrange(len(whole))] + draw.randbytes(draw.randrange(3))


def test_junk_in_the_mailbox_is_refused_and_leaves_the_run_as_it_was():
    folder, contents = Path("run/control"), list(junk(100))
    folder.mkdir(parents=True)
    for number, content in enumerate(contents):
        (folder / f"{number}.request").write_bytes(content)
    for name in (".request", "x" * 245 + ".request", "unanswerable.request"):
        (folder / name).write_text("{}")
    (folder / "unanswerable.reply").mkdir()
    (folder / "folder.request").mkdir()
    os.mkfifo(folder / "pipe.request")
    classifying("plain").run()
    classifying().run()
    assert_weights("run", "plain")
    assert not Mailbox(Path("run")).waiting()
    assert all("error" in Mailbox(Path("run")).take_reply(str(number)) for number in range(len(contents)))
