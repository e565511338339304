"""Weights in and out, a tensor at a time, as safetensors files with Hugging Face's index."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from framework.checkpoint.stored import Shelf, Stored
from framework.core.catalog import matches, own_name
from framework.core.errors import ConfigError, DamagedFileError, nearest, require
from framework.core.files import read_object, write_json
from framework.core.tensor_files import size_in_bytes, write_tensors
from framework.core.trees import fill

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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
        """Strictly: every tensor that no pattern in `optional` matches, and nothing else."""
        found = {self.aliases.get(name, name): tensor for name, tensor in stored.items()}
        exempt = set(optional)
        missing = [
            name
            for name in self.tensors
            if name not in found and name not in exempt and not any(matches(name, pattern) for pattern in exempt)
        ]
        left_over = [name for name in found if name not in self.tensors]
        misshapen = [
            f"{name} is {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in self.tensors.items()
            if name in found and tuple(found[name].shape) != tuple(tensor.shape)
        ]
        problems = {"Missing": missing, "Left over": left_over, "Of another shape": misshapen}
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
    siblings = [str(each) for each in path.parent.iterdir()] if path.parent.is_dir() else []
    require(
        _HUB_NAME.fullmatch(source) and not path.parent.is_dir(),
        f"source={source} does not exist. {nearest(source, siblings) if siblings else ''}",
    )
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(source, allow_patterns=["model*.safetensors", INDEX]))
    except Exception as error:
        raise ConfigError(f"source={source} is not a path, and could not be fetched from the hub: {error}") from error


def read_weights(path: Path) -> dict[str, Stored]:
    """The tensors of a safetensors file, or of a folder with one or with an index."""
    files = [path / SINGLE if path.is_dir() else path]
    if (path / INDEX).is_file():
        places = read_object(path / INDEX).get("weight_map")
        names = list(places.values()) if isinstance(places, dict) else []
        if not names or not all(
            isinstance(name, str) and re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names
        ):
            raise DamagedFileError(f"{path / INDEX} must map tensors to safetensors files in its own folder.")
        files = [path / name for name in sorted(set(names))]
    shelf, tensors = Shelf(), {}
    for file in files:
        require(file.is_file(), f"There are no weights at {file}.")
        require(file.suffix == ".safetensors", f"{file} is not a .safetensors file. Pickled weights can run code.")
        for key, (shape, dtype) in shelf.describe(file).items():
            tensors[key] = Stored(shelf, key, shape, dtype, [(file, (0,) * len(shape), shape)])
    return tensors
