"""Real signals, kills and hangs, on one rank and on several."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.jobs import assert_weights, result, saved_steps
from tests.processes import Command, cli
from tests.toy import heal, logged_step, waiting

RUN = ("experiment=toy", "hydra.run.dir=run")


@pytest.mark.parametrize(
    ("name", "target", "ranks"),
    [
        ("SIGTERM", "parent", 1),
        ("SIGINT", "group", 1),
        ("SIGTERM", "group", 2),
        ("SIGINT", "group", 2),
        ("SIGINT", "parent", 2),
        ("SIGUSR1", "parent", 3),
        ("SIGUSR2", "group", 2),
        ("SIGTERM", "rank", 3),
    ],
)
def test_a_signal_saves_and_exits_75(toy, name, target, ranks):
    options = (f"ranks={ranks}", "data.workers=2", "task.fault=wait", f"task.rank={ranks - 1}", "duration=1000000")
    command = Command(*RUN, *options).until(waiting)
    send = os.killpg if target == "group" else os.kill
    send(waiting()[0] if target == "rank" else command.pid, signal.Signals[name])
    heal()
    output = command.wait(75).output
    assert (result()["status"], saved_steps()) == ("interrupted", [result()["step"]])
    assert "Traceback" not in output
    assert len(list(Path("run/checkpoints").glob("*/*.safetensors"))) == ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_exits_at_once(toy, ranks):
    command = Command(*RUN, f"ranks={ranks}", "task.fault=wait", "data.workers=1").until(waiting)
    os.killpg(command.pid, signal.SIGINT)
    time.sleep(0.5)
    assert command.status is None
    os.killpg(command.pid, signal.SIGINT)
    command.wait(130, timeout=10)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("raise", "On rank 2: ValueError: the task broke"),
        ("exit", "On rank 2: SystemExit"),
        ("kill", "Rank 2 was killed by SIGKILL"),
        ("wait", "Rank 2 did not answer"),
    ],
)
def test_one_failing_rank_ends_all_and_is_named_once(toy, fault, expected):
    limit = ["parallel.timeout=5s"] if fault == "wait" else []
    output = Command(*RUN, "ranks=3", f"task.fault={fault}", "task.rank=2", "data.workers=1", *limit).wait(1, 25).output
    assert output.count(expected) == 1
    assert output.count("Traceback") <= 1
    assert (result()["status"], expected in result()["reason"]) == ("failed", True)


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_users_exception_keeps_its_traceback(toy, fault):
    assert 'experiments/toy/toy.py", line' in cli(*RUN, f"task.fault={fault}", status=1)
    assert "in misbehave" in Path("run/run.log").read_text()


def test_killing_the_parent_leaves_no_orphan(toy):
    command = Command(*RUN, "ranks=2", "data.workers=2", "task.fault=wait").until(waiting)
    assert len(command.family()) >= 7
    os.kill(command.pid, signal.SIGKILL)
    command.wait(-signal.SIGKILL)


@pytest.mark.parametrize("ranks", [1, 3])
def test_killed_twice_a_run_ends_bit_identical(toy, ranks):
    options = (
        "experiment=toy",
        f"ranks={ranks}",
        "data.workers=2",
        "duration=150",
        "checkpoint.every=7",
        "log.every=1",
    )
    cli(*options, "hydra.run.dir=straight")
    for step in (30, 75):
        command = Command(*options, "hydra.run.dir=run").until(lambda step=step: logged_step() >= step)
        os.killpg(command.pid, signal.SIGKILL)
        command.wait(-signal.SIGKILL)
    assert "Continuing from step" in cli(*options, "hydra.run.dir=run")
    assert_weights("run", "straight")
    assert Path("run/metrics.jsonl").read_text() == Path("straight/metrics.jsonl").read_text()


def test_ranks_are_spawned_where_forking_is_unsafe(toy):
    cli("experiment=toy", "ranks=2", "hydra.run.dir=forked")
    with (toy / "toy.py").open("a") as file:
        file.write("\nimport threading\nthreading.Thread(target=time.sleep, args=[999], daemon=True).start()\n")
        file.write("Path(f'imported-{os.getpid()}').touch()\n")
    assert "Traceback" not in cli(*RUN, "ranks=2")
    assert len(list(Path().glob("imported-*"))) == 3
    assert_weights("run", "forked")


def test_the_ranks_listen_only_on_loopback(toy):
    command = Command(*RUN, "ranks=2", "task.fault=wait").until(waiting)
    ours = set()
    for pid in command.family():
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                ours.add(os.readlink(descriptor))
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    sockets = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    heal()
    command.wait(0)
    listening = {row[1].partition(":")[0] for row in sockets if row[3] == "0A" and f"socket:[{row[9]}]" in ours}
    assert listening == {"0100007F"}  # 127.0.0.1


def test_a_rank_that_exits_with_status_0_before_its_work_is_done_has_failed(toy):
    (toy / "toy.py").write_text((toy / "toy.py").read_text().replace("sys.exit(0)", "os._exit(0)"))
    assert "Rank 1 exited with status 0" in cli(*RUN, "ranks=2", "task.fault=exit", "task.rank=1", status=1)


def test_a_rank_runs_its_own_exit_handlers_and_not_its_parents(toy):
    with (toy / "toy.py").open("a") as file:
        file.write("\nimport atexit\natexit.register(lambda: print('inherited by', os.environ.get('RANK')))\n")
        file.write("def model(width):\n    atexit.register(print, 'own handler')\n    return Model(width)\n")
    output = cli(*RUN, "ranks=2", "model._target_=experiments.toy.toy.model", "model.width=4")
    assert output.count("own handler") == 2
    assert "inherited by 0" not in output and "inherited by 1" not in output
