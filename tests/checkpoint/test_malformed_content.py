"""Whatever a checkpoint holds, its reader returns or explains, quickly and in little memory."""

import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from framework import Loss, Max
from framework.checkpoint import manifest
from framework.checkpoint.codec import encode
from framework.checkpoint.reader import Checkpoint
from framework.core.errors import DamagedFileError
from framework.rundir.directory import RunDir
from tests.fuzz import mutations, read_all, resign, spoil
from tests.jobs import InterruptAt, classifying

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
            if not SAVED.exists():  # The last content was that of an unfinished run, which went on.
                shutil.rmtree("run")
                short().run()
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


def test_a_caller_may_change_the_shared_state_that_it_was_given():
    short().run()
    checkpoint = Checkpoint(SAVED, torch.device("cpu"))
    for _ in range(2):
        shared = checkpoint.shared()
        assert (shared["progress"]["step"], shared["omitted"]) == (2, [])
        shared["progress"]["step"] = 7
        shared["omitted"].append("0.weight")


def test_malformed_shared_state_is_refused_however_often_it_is_asked_for():
    short().run()
    part = SAVED / "rank-0.json"
    part.write_text(part.read_text().replace('"had_source"', '"other"'))
    checkpoint = Checkpoint(SAVED, torch.device("cpu"))
    for _ in range(2):
        with pytest.raises(DamagedFileError, match="had_source is missing"):
            checkpoint.shared()


@pytest.mark.parametrize("step", ["1", -1, 1.5, True, None, [1]])
def test_a_roll_back_that_is_not_a_step_is_refused(step):
    short().run()
    part = json.loads((SAVED / "rank-0.json").read_text())
    part["shared"]["dict"].append(["roll_back", step])
    (SAVED / "rank-0.json").write_text(json.dumps(part))
    resign(SAVED)
    with pytest.raises(DamagedFileError, match="step-000002 is damaged: roll_back cannot be"):
        short(duration=4).run()


def in_pieces(whole, regions):
    """Open a checkpoint in which each rank wrote one region of a tensor, as its own state."""
    SAVED.mkdir(parents=True)
    own = encode({"feed": {"whole": whole}, "totals": {}, "callbacks": {}}, "own", {})
    for rank, region in enumerate(regions):
        shards = {"own/feed/whole": [whole.shape, [span.start for span in region]]}
        (SAVED / f"rank-{rank}.json").write_text(json.dumps({"own": own, "named": {}, "shards": shards}))
        save_file({"own/feed/whole": whole[region].contiguous()}, SAVED / f"rank-{rank}.safetensors")
    files = {path.name: {} for path in SAVED.iterdir()}
    content = {"format": manifest.FORMAT, "step": 2, "ranks": len(regions), "files": files, "pins": []}
    (SAVED / manifest.NAME).write_text(manifest.render(content))
    resign(SAVED)
    return Checkpoint(SAVED, torch.device("cpu"))


@pytest.mark.parametrize(
    "regions",
    [
        [np.s_[0:2, 0:4], np.s_[1:3, 0:4]],
        [np.s_[0:4, 2:4], np.s_[0:4, 1:3]],
        [np.s_[0:2, 0:4], np.s_[2:4, 0:2], np.s_[1:3, 2:4]],
    ],
    ids=["rows", "columns", "a corner"],
)
def test_pieces_that_overlap_are_refused_though_their_sizes_add_up(regions):
    with pytest.raises(DamagedFileError, match="pieces of own/feed/whole overlap"):
        in_pieces(torch.ones(4, 4), regions)


def test_uneven_repeated_and_empty_pieces_make_up_a_tensor():
    whole = torch.arange(16.0).view(4, 4)
    grid = [np.s_[3:4, 1:4], np.s_[0:3, 0:1], np.s_[0:3, 1:4], np.s_[3:4, 0:1]]
    assert in_pieces(whole, [*grid, grid[0], np.s_[4:4, 0:4]]).own(0)["feed"]["whole"].equal(whole)
