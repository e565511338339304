"""Reading a checkpoint, into any layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.codec import decode
from framework.checkpoint.manifest import read_manifest
from framework.checkpoint.stored import Shelf, Stored
from framework.core.errors import DamagedFileError
from framework.core.files import read_object
from framework.core.trees import fill


class Checkpoint:
    """Verify the directory first: this class trusts the checksums, though not the content."""

    def __init__(self, path: Path, device: torch.device):
        manifest = read_manifest(path)
        self.path, self.device, self.step, self.ranks = path, device, manifest["step"], manifest["ranks"]
        self._parts = [read_object(path / f"rank-{rank}.json", 2**32) for rank in range(self.ranks)]
        self._tensors: dict[str, Stored] = {}
        shelf = Shelf()
        with self._well_formed():
            for rank, part in enumerate(self._parts):
                file = path / f"rank-{rank}.safetensors"
                for key, (sizes, dtype) in shelf.describe(file).items():
                    shape, offsets = part["shards"].get(key, (sizes, [0] * len(sizes)))
                    stored = self._tensors.setdefault(key, Stored(shelf, key, tuple(map(int, shape)), dtype))
                    stored.pieces.append((file, tuple(map(int, offsets)), sizes))

    @contextmanager
    def _well_formed(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
            raise DamagedFileError(f"{self.path} is not a well-formed checkpoint ({error!r}).") from error

    def _decode(self, value: Any, like: Tensor | None = None) -> Any:
        def read(key: str) -> Tensor:
            stored = self._tensors[key]
            if like is None or stored.shape != like.shape:
                return stored[()].to(self.device if like is not None and stored.shape else "cpu", copy=True)
            tensor = torch.empty_like(like, dtype=stored.dtype, requires_grad=False)
            fill(tensor, stored)
            return tensor

        return decode(value, read, self.device)

    def shared(self) -> dict[str, Any]:
        with self._well_formed():
            return dict(self._decode(self._parts[0]["shared"]))

    def own(self, rank: int) -> dict[str, Any]:
        with self._well_formed():
            return dict(self._decode(self._parts[rank]["own"]))

    def _section(self, section: str) -> dict[str, Any]:
        return {name: tree for part in self._parts for name, tree in part["named"].get(section, {}).items()}

    def named(self, section: str, like: Mapping[str, Tensor]) -> dict[str, Any]:
        """The state stored under these names. Tensors shaped as their parameter are sharded as it is."""
        with self._well_formed():
            return {
                name: self._decode(tree, like[name]) for name, tree in self._section(section).items() if name in like
            }

    def weights(self, *, averaged: bool) -> dict[str, Stored]:
        """The model's tensors, tied ones under each of their names. `averaged` gives the ones it is evaluated with."""
        with self._well_formed():
            shared = self.shared()
            trees = self._section("model") | (
                self._section(shared["averaged"]) if averaged and shared["averaged"] else {}
            )
            tensors = {name: self._tensors[tree["tensor"][0]] for name, tree in trees.items()}
            return tensors | {alias: tensors[name] for alias, name in shared["aliases"].items() if name in tensors}
