import itertools
import json
import os
import random
import resource
import shutil
import signal
import threading
import time
import zlib
from collections import Counter, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from framework import ConfigError, RunError
from framework.checkpoint import manifest, store
from framework.checkpoint.codec import decode, encode
from framework.checkpoint.reader import Checkpoint
from framework.core.errors import DamagedFileError
from framework.core.tensors import local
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


@pytest.mark.parametrize("name", ["rank-0.safetensors", "rank-0.json", "manifest.json"])
def test_any_flipped_bit_or_truncation_is_detected(name):
    periodic(duration=1).run()
    path, draw = Path("run/checkpoints/step-000001", name), random.Random(0)
    intact = path.read_bytes()
    for bit in draw.sample(range(8 * len(intact)), 300):
        damaged = bytearray(intact)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged if bit % 5 else intact[: bit // 8])
        with pytest.raises(DamagedFileError, match=name):
            manifest.verify(path.parent)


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
            seen[event.step] = local(event.model[0].weight).detach().clone()

    monkeypatch.setattr(store, "write_tensors", slow)
    job = periodic(checkpoint_every=1, checkpoint_keep=None, callbacks=[Remember()], parallel=FSDP())
    by_rank = on_ranks(ranks, lambda: job.run() and seen)
    assert saved_steps() == list(range(1, 13))
    for rank, step in itertools.product(range(ranks), saved_steps()):
        stored = load_file(f"run/checkpoints/step-{step:06d}/rank-{rank}.safetensors")
        assert stored["model/0.weight"].equal(by_rank[rank][step])


def resign(directory, **changes):
    """What a stranger could do: change a checkpoint, and give it fitting checksums."""
    content = json.loads((directory / "manifest.json").read_text())
    del content["crc32"]
    for name in content["files"]:
        data = (directory / name).read_bytes()
        content["files"][name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    (directory / "manifest.json").write_text(manifest.render(content | changes))


def test_a_strangers_checkpoint_reaches_nothing_outside_itself(tmp_path):
    periodic("first", duration=1).run()
    folder = tmp_path / "first/checkpoints/step-000001"
    shutil.copy(folder / "rank-0.safetensors", tmp_path / "private.safetensors")
    (folder / "rank-0.safetensors").unlink()
    (folder / "rank-0.safetensors").symlink_to(tmp_path / "private.safetensors")
    with pytest.raises(DamagedFileError, match="not a plain file"):
        classifying(source=folder).run()
    resign(folder, files={"../../../private.safetensors": {}, "rank-0.json": {}})
    with pytest.raises(DamagedFileError, match="not a checkpoint's"):
        classifying(source=folder).run()


def test_pickled_weights_are_never_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for name in ("weights.pt", "weights.safetensors"):
        torch.save(Trap(), name)
        with pytest.raises(RunError, match="safetensors"):
            classifying(source=name).run()
    assert not (tmp_path / "sprung").exists()


def test_a_later_format_is_refused_and_not_taken_for_damage():
    periodic(callbacks=[InterruptAt(4)]).run()
    resign(Path("run/checkpoints/step-000004"), format=2)
    with pytest.raises(ConfigError, match="has format 2; this version reads format 1"):
        periodic().run()


def mutated(value, draw):
    if isinstance(value, dict | list) and value and draw.random() < 0.85:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(value[key], draw)
        return value
    return draw.choice(
        [
            None,
            -1,
            10**30,
            0.5,
            "../x",
            [],
            {},
            [[10**12, 10**12], [0, 0]],
            {"tensor": 1},
            {"numpy": ["O", [1], "AAAAAAAAAAA=", 0]},
        ]
    )


@pytest.mark.parametrize("name", ["manifest.json", "rank-0.json"])
def test_fuzzed_checkpoints_load_or_give_a_clear_error(name):
    periodic(duration=1).run()
    folder, draw, outcomes = Path("run/checkpoints/step-000001"), random.Random(1), Counter()
    intact = {path: path.read_text() for path in folder.glob("*.json")}
    for _ in range(400):
        for path, text in intact.items():
            path.write_text(text)
        content = json.loads(intact[folder / name])
        if name == "manifest.json":
            key = draw.choice(["format", "step", "ranks", "files"])
            resign(folder, **{key: mutated(content[key], draw)})
        else:
            (folder / name).write_text(json.dumps(mutated(content, draw)))
            resign(folder)
        try:
            manifest.verify(folder)
            saved = Checkpoint(folder, torch.device("cpu"))
            saved.own(0), saved.named("optimizer", dict(network().named_parameters()))
            [tensor[()] for tensor in saved.weights(averaged=True).values()]
            outcomes["loaded"] += 1
        except RunError as error:
            assert str(folder) in str(error) or "pieces" in str(error)
            outcomes["refused"] += 1
    assert outcomes["refused"] > 100


def test_state_of_many_kinds_survives_the_codec():
    state = {
        "plain": [1, 2.5, None, "é", float("inf"), 2**80],
        3: (b"\x00\xff", {1, 2}, deque([(1, 2)], 5), Counter({4: 2})),
        ("a", 1): {"tensor": "only a word"},
    }
    arrays = [np.arange(6).reshape(2, 3), np.float32(1.5), torch.arange(3)]
    tensors = {}
    text = json.dumps(encode([state, arrays], "state", tensors))
    restored, (array, scalar, tensor) = decode(json.loads(text), tensors.__getitem__, torch.device("cpu"))
    assert repr(restored) == repr(state)
    assert (array.tolist(), repr(scalar), tensor.tolist()) == ([[0, 1, 2], [3, 4, 5]], repr(arrays[1]), [0, 1, 2])
    with pytest.raises(RunError, match="state/lock is a lock"):
        encode({"lock": threading.Lock()}, "state", {})


def test_a_file_larger_than_the_writers_cache_is_whole():
    tensors = {"large": torch.arange(17_000_001, dtype=torch.int32), "after": torch.ones(3, dtype=torch.int8)}
    facts = store.write_tensors(Path("file"), tensors)
    torch.testing.assert_close(load_file("file"), tensors)
    assert facts == {"bytes": Path("file").stat().st_size, "crc32": zlib.crc32(Path("file").read_bytes())}
