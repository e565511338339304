"""Finding, loading and exporting a model's weights, a tensor at a time, as safetensors in Hugging Face's layout."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from framework.compat.pytorch import EXTRA_STATE_SUFFIX
from framework.core.catalog import uncompiled_name
from framework.core.errors import ConfigError, DamagedFileError, list_some, require, suggest
from framework.core.files import read_json_object, write_json
from framework.core.tensor_files import SafetensorsFiles, StoredTensor, size_in_bytes, write_tensors
from framework.core.tensors import TensorLike, copy_local_

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"  # names the file of each tensor, if the weights are split into shards
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD_NAME = re.compile(r"[\w.-]{1,200}\.safetensors", re.ASCII)


class ModelState:
    """A model's state dict, sorted into the three kinds of entry that are stored differently."""

    def __init__(self, model: nn.Module):
        self.model = model
        self.tensors: dict[str, Tensor] = {}  # the parameters and buffers, not copies; a tied one under its first name
        self.aliases: dict[str, str] = {}  # that first name, for each further name of a tied tensor
        self.extra: dict[str, Any] = {}  # everything else, such as what a module's `get_extra_state` returns
        self._state_dict = model.state_dict(keep_vars=True)
        first_names: dict[int, str] = {}
        for key, value in self._state_dict.items():
            name = uncompiled_name(key)
            if not isinstance(value, Tensor) or key.endswith(EXTRA_STATE_SUFFIX):
                self.extra[key] = value
            elif first_names.setdefault(id(value), name) == name:
                self.tensors[name] = value
            else:
                self.aliases[name] = first_names[id(value)]

    def load(
        self,
        stored: Mapping[str, TensorLike],
        origin: str,
        optional: Collection[str] = (),
        extra: dict[str, Any] | None = None,
    ) -> None:
        """Copy this rank's part of each stored tensor into the model. If anything does not fit, nothing is copied.

        A tied tensor needs only one of its names, and those in `optional` may be missing. `origin` says where the
        tensors come from, for the error message. `extra` has entries like those of `self.extra`.
        """
        given = {self._first_name(name): tensor for name, tensor in stored.items()}
        exempt = {self._first_name(name) for name in optional}
        mismatches = {
            "Missing": [name for name in self.tensors if name not in given and name not in exempt],
            "Left over": [name for name in given if name not in self.tensors],
            "Of another shape": [
                f"{name} is {tuple(given[name].shape)}, not {tuple(tensor.shape)}"
                for name, tensor in self.tensors.items()
                if name in given and tuple(given[name].shape) != tuple(tensor.shape)
            ],
            "Tied in the model, but different here": [
                name for name, tensor in stored.items() if not _are_equal(tensor, given[self._first_name(name)])
            ],
        }
        if any(mismatches.values()):
            lines = [f"  {label}: {list_some(names)}" for label, names in mismatches.items() if names]
            raise ConfigError("\n".join([f"The weights in {origin} do not fit the model.", *lines]))
        for name, tensor in self.tensors.items():
            if name in given and not tensor.is_meta:  # A meta tensor belongs to another pipeline stage.
                copy_local_(tensor, given[name])
        # A module's state dict hook may have handed out copies. They were filled above, and it must take them back.
        held = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        copies = {key: each for key, each in self._state_dict.items() if key not in self.extra and id(each) not in held}
        if copies or extra:
            self.model.load_state_dict(copies | (extra or {}), strict=False)

    def _first_name(self, name: str) -> str:
        return self.aliases.get(name, name)


def _are_equal(one: TensorLike, other: TensorLike) -> bool:
    return one is other or one[()].equal(other[()])


def export(tensors: Mapping[str, TensorLike], directory: Path, shard_bytes: float) -> None:
    """Write the tensors to model.safetensors, or to shards with an index if they take more than `shard_bytes`."""
    shards: list[dict[str, TensorLike]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1] and filled + size_in_bytes(tensor) > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += size_in_bytes(tensor)
    if len(shards) == 1:
        write_tensors(directory / SINGLE, tensors)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_tensors(directory / file_name, shard)
        weight_map |= dict.fromkeys(shard, file_name)
    total_size = sum(map(size_in_bytes, tensors.values()))
    write_json(directory / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def locate(source: str) -> Path:
    """Return the path that a `source` names. A model on the Hugging Face hub is downloaded to its cache first."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if path.parent.is_dir():
        raise ConfigError(f"source={source} does not exist. {suggest(source, path.parent.iterdir())}")
    require(_HUB_NAME.fullmatch(source) and path.suffix != ".safetensors", f"source={source} does not exist.")
    try:
        return _download_quietly(source)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"source={source} is not a path, and could not be fetched from the hub: {cause}") from error


def _download_quietly(name: str) -> Path:
    from huggingface_hub import snapshot_download, utils

    were_shown = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()  # This is a switch for the whole process.
    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", INDEX]))
    finally:
        if were_shown:
            utils.enable_progress_bars()


def read_weights(path: Path) -> dict[str, StoredTensor]:
    """Return stored weights by name, without reading their values.

    Args:
        path: A .safetensors file, a model.safetensors.index.json, or a folder with model.safetensors or that index.

    Example:
        weight = read_weights(Path("run/weights"))["head.weight"][()]  # [()] reads the whole tensor
    """
    files = SafetensorsFiles()
    tensors: dict[str, StoredTensor] = {}
    for file in _weight_files(path):
        for key, tensor in files.tensors(file).items():
            if key in tensors:
                raise DamagedFileError(f"{key} is in both {tensors[key].pieces[0].path} and {file}.")
            tensors[key] = tensor
    return tensors


def _weight_files(path: Path) -> list[Path]:
    if path.name == INDEX:
        return _indexed_files(path.parent)
    if not path.is_dir():
        require(
            path.suffix == ".safetensors",
            f"{path} is not a .safetensors file. Pickled weights can run code, so they are not loaded.",
        )
        return [path]
    if (path / SINGLE).exists():  # It comes before the index, as it does in transformers.
        return [_file_inside(path, SINGLE)]
    require((path / INDEX).exists(), f"{path} holds neither a checkpoint, nor {SINGLE}, nor {INDEX}.")
    return _indexed_files(path)


def _indexed_files(folder: Path) -> list[Path]:
    weight_map = read_json_object(_file_inside(folder, INDEX)).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and _SHARD_NAME.fullmatch(name) for name in names):
        raise DamagedFileError(f"{folder / INDEX} must map tensors to safetensors files in its own folder.")
    return [_file_inside(folder, name) for name in sorted(set(names))]


def _file_inside(folder: Path, name: str) -> Path:
    """Return a file that really is in the folder. Only the hub's cache may link out of one, to its store of blobs."""
    file = folder / name
    if not file.is_file():
        raise DamagedFileError(f"{file} is missing, or is not a file.")
    real_folder = folder.resolve()
    real_file = file.resolve()
    is_hub_blob = (
        real_folder.match("models--*/snapshots/*")
        and real_file.is_relative_to(real_folder.parents[2])
        and "blobs" in real_file.parts
    )
    if real_file.parent != real_folder and not is_hub_blob:
        raise DamagedFileError(f"{file} is a link out of its folder. Copy the file there, or give it as the source.")
    return file
