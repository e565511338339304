import json
import os
import random
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from framework import ConfigError, RunError
from framework.checkpoint import manifest
from framework.checkpoint.reader import Checkpoint
from framework.core.errors import DamagedFileError
from tests.fuzz import resign
from tests.jobs import InterruptAt, classifying, network

periodic = partial(classifying, checkpoint_every=3, data={"val": None})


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
