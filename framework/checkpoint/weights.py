"""Weights in and out, a tensor at a time, as safetensors files with Hugging Face's index."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from framework.checkpoint.stored import SafetensorsFiles, StoredTensor
from framework.core.catalog import own_name
from framework.core.errors import ConfigError, DamagedFileError, nearest, require
from framework.core.files import read_object, write_json
from framework.core.tensor_files import size_in_bytes, write_tensors
from framework.core.tensors import fill

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD_NAME = re.compile(r"[\w.-]{1,200}\.safetensors", re.ASCII)


class ModelState:
    """A model's state dict, split into tensors (tied ones once), their other names, and the rest."""

    def __init__(self, model: nn.Module):
        self.model = model
        self.tensors: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        self.extra: dict[str, Any] = {}
        self._raw = model.state_dict(keep_vars=True)
        first: dict[int, str] = {}
        for key, value in self._raw.items():
            name = own_name(key)
            if not isinstance(value, Tensor) or key.endswith("_extra_state"):
                self.extra[key] = value
            elif first.setdefault(id(value), name) == name:
                self.tensors[name] = value
            else:
                self.aliases[name] = first[id(value)]

    def load(self, stored: Mapping[str, Any], origin: str, optional: Collection[str] = (), extra: Any = None) -> None:
        """Strictly: every tensor that `optional` does not name, and nothing else. A refusal changes nothing."""
        found = {self.aliases.get(name, name): tensor for name, tensor in stored.items()}
        exempt = {self.aliases.get(name, name) for name in optional}
        problems = {
            "Missing": [name for name in self.tensors if name not in found and name not in exempt],
            "Left over": [name for name in found if name not in self.tensors],
            "Of another shape": [
                f"{name} is {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
                for name, tensor in self.tensors.items()
                if name in found and tuple(found[name].shape) != tuple(tensor.shape)
            ],
            "Tied in the model, but different here": [
                name for name, tensor in stored.items() if not _same(tensor, found[self.aliases.get(name, name)])
            ],
        }
        if any(problems.values()):
            lines = [f"  {label}: {_some(names)}" for label, names in problems.items() if names]
            raise ConfigError("\n".join([f"The weights in {origin} do not fit the model.", *lines]))
        for name, tensor in self.tensors.items():
            if name in found and not tensor.is_meta:
                fill(tensor, found[name])
        # A module with hooks of its own may have handed out copies, which it must now take back.
        real = {id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        copies = {key: value for key, value in self._raw.items() if key not in self.extra and id(value) not in real}
        if copies or extra:
            self.model.load_state_dict(copies | (extra or {}), strict=False)


def _same(one: Any, other: Any) -> bool:
    return one is other or one[()].equal(other[()])


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def export(tensors: Mapping[str, Any], directory: Path, shard_bytes: float) -> None:
    shards: list[dict[str, Any]] = [{}]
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
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        write_tensors(directory / file, shard)
    index = {name: file for file, shard in files.items() for name in shard}
    write_json(
        directory / INDEX, {"metadata": {"total_size": sum(map(size_in_bytes, tensors.values()))}, "weight_map": index}
    )


def locate(source: str) -> Path:
    """A path as it is, or the local copy of a model on the Hugging Face hub."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if path.parent.is_dir():
        raise ConfigError(f"source={source} does not exist. {nearest(source, path.parent.iterdir())}")
    require(_HUB_NAME.fullmatch(source) and path.suffix != ".safetensors", f"source={source} does not exist.")
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        return Path(snapshot_download(source, allow_patterns=["model*.safetensors", INDEX]))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"source={source} is not a path, and could not be fetched from the hub: {cause}") from error


def read_weights(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, or of a folder with one or with an index."""
    if path.name == INDEX:
        files = _shards(path.parent)
    elif not path.is_dir():
        require(
            path.suffix == ".safetensors",
            f"{path} is not a .safetensors file. Pickled weights can run code, so they are not loaded.",
        )
        files = [path]
    elif (path / SINGLE).exists():  # before the index, as transformers does
        files = [_member(path, SINGLE)]
    else:
        require((path / INDEX).exists(), f"{path} holds neither a checkpoint, nor {SINGLE}, nor {INDEX}.")
        files = _shards(path)
    shelf, tensors = SafetensorsFiles(), dict[str, StoredTensor]()
    for file in files:
        for key, (shape, dtype) in shelf.describe(file).items():
            if key in tensors:
                raise DamagedFileError(f"{key} is in both {tensors[key].pieces[0][0]} and {file}.")
            tensors[key] = StoredTensor(shelf, key, shape, dtype, [(file, (0,) * len(shape), shape)])
    return tensors


def _shards(folder: Path) -> list[Path]:
    places = read_object(_member(folder, INDEX)).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and _SHARD_NAME.fullmatch(name) for name in names):
        raise DamagedFileError(f"{folder / INDEX} must map tensors to safetensors files in its own folder.")
    return [_member(folder, name) for name in sorted(set(names))]


def _member(folder: Path, name: str) -> Path:
    """A file that is really in the folder. Only the hub's cache may link out of one, to its store of blobs."""
    file, home = folder / name, folder.resolve()
    if not file.is_file():
        raise DamagedFileError(f"{file} is missing, or is not a file.")
    real = file.resolve()
    cached = home.match("models--*/snapshots/*") and real.is_relative_to(home.parents[2]) and "blobs" in real.parts
    if real.parent != home and not cached:
        raise DamagedFileError(f"{file} is a link out of its folder. Copy the file there, or give it as the source.")
    return file
