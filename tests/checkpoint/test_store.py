import itertools
import os
import resource
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from framework import RunError
from framework.checkpoint import store
from framework.core.errors import DamagedFileError
from framework.core.tensors import local_tensor
from framework.parallel import DDP, FSDP
from tests.engine.test_evaluator import scripted
from tests.jobs import InterruptAt, assert_weights, classifying, network, points, result, saved_steps, weights
from tests.processes import FORK, on_ranks

periodic = partial(classifying, checkpoint_every=3, data={"val": None})


def contents(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def killed_at(moment):
    """Train, and die at the given one of the calls by which files reach the disk."""
    calls = iter(range(1000))
    for name in ("fsync", "rename", "replace", "rmdir"):
        real = getattr(os, name)

        def dying(*args, real=real, **kwargs):
            if next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        setattr(os, name, dying)
    periodic(f"run{moment}", checkpoint_keep=1, duration=6).run()


def test_a_kill_at_any_stage_of_saving_loses_nothing():
    periodic("straight", duration=6).run()
    for moment in range(1000):
        process = FORK.Process(target=killed_at, args=(moment,))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert periodic(f"run{moment}", checkpoint_keep=1, duration=6).run().status == "completed"
        assert_weights(f"run{moment}", "straight")
        assert not [path for path in Path(f"run{moment}").rglob(".*") if path.name != ".lock"]
    assert moment > 20


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_newest_intact_checkpoint_is_used(ranks):
    on_ranks(ranks, lambda: (periodic("straight").run(), periodic(callbacks=[InterruptAt(7)]).run()))
    os.truncate(f"run/checkpoints/step-000007/rank-{ranks - 1}.safetensors", 20)
    on_ranks(ranks, periodic().run)
    log = Path("run/run.log").read_text()
    assert "WARNING run/checkpoints/step-000007" in log
    assert "Continuing from step 6" in log
    assert_weights("run", "straight")


def test_with_none_intact_nothing_is_deleted():
    periodic(callbacks=[InterruptAt(7)]).run()
    for path in Path("run/checkpoints").glob("*/rank-0.json"):
        path.write_text("{}")
    before = contents("run/checkpoints") | {"rows": Path("run/metrics.jsonl").read_bytes()}
    with pytest.raises(DamagedFileError, match="no intact checkpoint"):
        periodic().run()
    assert before == contents("run/checkpoints") | {"rows": Path("run/metrics.jsonl").read_bytes()}


@pytest.mark.parametrize(("ranks", "parallel"), [(1, DDP()), (3, DDP()), (2, FSDP())], ids=["alone", "ddp", "fsdp"])
def test_a_save_that_fails_on_one_rank_fails_the_run_and_prunes_nothing(ranks, parallel):
    class FillDisk:
        def on_step_done(self, event):
            if event.step == 5 and event.rank == ranks - 1:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (300, resource.RLIM_INFINITY))

        def on_checkpoint_saved(self, event):
            pass

    def train():
        try:
            periodic(checkpoint_keep=1, duration=10**6, log_every=None, callbacks=[FillDisk()], parallel=parallel).run()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    with pytest.raises(RunError, match=rf"Could not write .*step-000006.*rank-{ranks - 1}.*File too large"):
        on_ranks(ranks, train)
    assert os.listdir("run/checkpoints") == ["step-000003"]
    assert result()["status"] == "failed"


def test_a_background_failure_ends_the_run_without_waiting_for_the_next_save(monkeypatch):
    def refuse(path, data):
        raise RunError(f"Could not write {path}: Permission denied")

    monkeypatch.setattr(store, "_write_bytes", refuse)
    with pytest.raises(RunError, match="Permission denied"):
        classifying(
            duration=10**9, evaluate_every=10, task=scripted([1.0] + [2.0] * 10**6), data={"val": points(1)}
        ).run()


def test_latest_and_best_survive_a_worsening_score():
    options = {"task": scripted([3.0, 1.0, 2.0, 4.0]), "data": {"val": points(1)}, "evaluate_every": 3}
    classifying(checkpoint_keep=1, checkpoint_every=1, **options).run()
    assert saved_steps() == [6, 12]


def test_a_source_is_only_read():
    classifying("first").run()
    before = contents("first")
    frozen = partial(torch.optim.SGD, lr=0)
    for name, source in [("run", "first"), ("checkpoint", "first/checkpoints/step-000012"), ("file", "first/weights")]:
        classifying(name, source=source, optimizer=frozen, checkpoint_use="last", checkpoint_keep=1, seed=5).run()
        assert_weights(name, "first")
    assert contents("first") == before


def test_compiled_and_distributed_runs_keep_the_models_own_names():
    def compiled():
        return torch.compile(network(), backend="eager")

    on_ranks(2, classifying(model=compiled, callbacks=[InterruptAt(2)]).run)
    classifying(callbacks=[InterruptAt(4)]).run()
    classifying(model=compiled).run()
    network().load_state_dict(weights())


@pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "fsdp"])
def test_a_slow_disk_gets_one_save_at_a_time_each_with_its_own_weights(monkeypatch, ranks):
    write, busy, seen = store.write_tensors, threading.Lock(), {}

    def slow(path, tensors):
        assert busy.acquire(blocking=False)
        time.sleep(0.03)
        written = write(path, tensors)
        busy.release()
        return written

    class Remember:
        def on_step_done(self, event):
            seen[event.step] = local_tensor(event.model[0].weight).detach().clone()

    monkeypatch.setattr(store, "write_tensors", slow)
    job = periodic(checkpoint_every=1, checkpoint_keep=None, callbacks=[Remember()], parallel=FSDP())
    by_rank = on_ranks(ranks, lambda: job.run() and seen)
    assert saved_steps() == list(range(1, 13))
    for rank, step in itertools.product(range(ranks), saved_steps()):
        stored = load_file(f"run/checkpoints/step-{step:06d}/rank-{rank}.safetensors")
        assert stored["model/0.weight"].equal(by_rank[rank][step])
