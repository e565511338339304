import json
import os
import pickle
from pathlib import Path

import huggingface_hub as hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from framework import ConfigError, RunError
from framework.checkpoint.weights import INDEX, export, locate, read_weights
from tests.processes import on_ranks


@pytest.fixture
def folder():
    """A folder from a stranger, beside a file that is none of its business."""
    save_file({"secret": torch.ones(1)}, "private.safetensors")
    Path("given").mkdir()
    return Path("given")


def write_index(folder, places):
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def test_shards_keep_to_their_size_and_hold_every_tensor_once(folder):
    listed = [torch.randn(3).bfloat16(), torch.tensor(7), torch.randn(50, 2), torch.ones(0, 2), torch.randn(9).double()]
    tensors = {f"t{number}": tensor for number, tensor in enumerate(listed)}
    export(tensors, folder, 100)
    index = json.loads((folder / INDEX).read_text())
    shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert all(len(shard) == 1 or sum(each.nbytes for each in shard.values()) <= 100 for shard in shards.values())
    for source in (folder, folder / INDEX):
        torch.testing.assert_close({name: each[()] for name, each in read_weights(source).items()}, tensors)


@pytest.mark.parametrize("name", ["../private.safetensors", "{}/private.safetensors", "a.bin", "a\0.safetensors", 7])
def test_an_index_cannot_point_out_of_its_folder(folder, name):
    write_index(folder, {"secret": name.format(Path.cwd()) if isinstance(name, str) else name})
    with pytest.raises(RunError, match="in its own folder"):
        read_weights(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "shard.safetensors"])
def test_a_link_cannot_lead_out_of_the_folder(folder, name):
    write_index(folder, {"secret": name})
    (folder / name).symlink_to("../private.safetensors")
    with pytest.raises(RunError, match="a link out of its folder"):
        read_weights(folder)


def test_the_links_of_the_hub_cache_are_followed():
    snapshot, blobs = Path("models--a--b/snapshots/abc"), Path("models--a--b/blobs")
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    save_file({"w": torch.ones(1)}, blobs / "123")
    (snapshot / "model.safetensors").symlink_to("../../blobs/123")
    assert read_weights(snapshot).keys() == {"w"}


def test_a_missing_shard_and_a_tensor_in_two_shards_are_named(folder):
    write_index(folder, {"w": "a.safetensors", "v": "b.safetensors"})
    save_file({"w": torch.ones(1)}, folder / "a.safetensors")
    with pytest.raises(RunError, match=r"b\.safetensors is missing"):
        read_weights(folder)
    save_file({"w": torch.zeros(1), "v": torch.ones(1)}, folder / "b.safetensors")
    with pytest.raises(RunError, match="w is in both"):
        read_weights(folder)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_a_pickle_is_never_run(folder, name):
    (folder / name).write_bytes(pickle.dumps(Trap()))
    for source in (folder, folder / name):
        with pytest.raises(RunError, match="safetensors"):
            read_weights(source)
    assert not Path("sprung").exists()


def test_a_truncated_file_is_named(folder):
    (folder / "model.safetensors").write_bytes(Path("private.safetensors").read_bytes()[:-1])
    with pytest.raises(RunError, match=r"model\.safetensors is not a readable"):
        read_weights(folder)


def test_a_misspelt_path_is_not_taken_for_a_name_on_the_hub():
    Path("outputs/first").mkdir(parents=True)
    with pytest.raises(ConfigError, match=r"does not exist. Did you mean outputs/first\?"):
        locate("outputs/frist")
    with pytest.raises(ConfigError, match="does not exist"):
        locate("wieghts/model.safetensors")


@pytest.mark.parametrize("disabled", [False, True])
def test_a_download_is_quiet_and_leaves_the_hubs_progress_bars_as_they_were(monkeypatch, disabled):
    def download(name, allow_patterns):
        return "quiet" if hub.utils.are_progress_bars_disabled() else "noisy"

    def host():
        if disabled:
            hub.utils.disable_progress_bars()
        else:
            hub.utils.enable_progress_bars()
        return locate("owner/name"), hub.utils.are_progress_bars_disabled()

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert on_ranks(1, host) == [(Path("quiet"), disabled)]
