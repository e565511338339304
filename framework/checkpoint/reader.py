"""Reading a checkpoint, into any layout."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.codec import decode
from framework.checkpoint.manifest import read_manifest
from framework.checkpoint.stored import SafetensorsFiles, StoredTensor
from framework.core.errors import DamagedFileError, RunError
from framework.core.files import read_object
from framework.core.schema import COUNT, check_schema, is_number
from framework.core.tensors import fill

_PART = {"own": dict, "named": {str: dict}, "shards": {str: [[COUNT]]}}
_SHARED = {
    "progress": {
        **dict.fromkeys(("step", "updates", "skipped", "examples", "epoch", "cursor", "stage"), COUNT),
        "tokens": is_number,
        "stage_start": dict.fromkeys(("step", "tokens", "epoch", "cursor"), is_number),
    },
    **dict.fromkeys(("logged_at", "evaluated_at", "rows", "non_finite"), COUNT),
    "latest": {str: is_number},
    "best": (None, {"step": COUNT, "metric": str, "direction": str, "value": is_number}),
    "kept": {str: COUNT},
    "identity": {"seed": int},
    "aliases": {str: str},
    "averaged": (None, str),
    "omitted": [str],
    "followed": [str],
    "extra": dict,
    "rates": {"clock": is_number, "held": is_number, "scores": [is_number]},
    "had_source": bool,
}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


class Checkpoint:
    """Verify the directory first: this class trusts the checksums, though not the content."""

    def __init__(self, path: Path, device: torch.device):
        manifest = read_manifest(path)
        self.path, self.device, self.step, self.ranks = path, device, manifest["step"], manifest["ranks"]
        self._parts = [read_object(path / f"rank-{rank}.json", 2**32) for rank in range(self.ranks)]
        self._tensors: dict[str, StoredTensor] = {}
        shelf = SafetensorsFiles()
        with self.well_formed():
            for rank, part in enumerate(self._parts):
                check_schema(part, _PART, path / f"rank-{rank}.json")
                file = path / f"rank-{rank}.safetensors"
                for key, (sizes, dtype) in shelf.describe(file).items():
                    shape, offsets = part["shards"].get(key, (sizes, [0] * len(sizes)))
                    stored = self._tensors.setdefault(key, StoredTensor(shelf, key, tuple(shape), dtype))
                    spans = zip(offsets, sizes, stored.shape, strict=True)
                    if all(sizes) and any(at + size > whole for at, size, whole in spans):
                        raise ValueError(f"a piece of {key} lies outside it")
                    stored.pieces.append((file, tuple(offsets), sizes))
            for key, stored in self._tensors.items():
                filled = [(offsets, math.prod(sizes)) for _, offsets, sizes in stored.pieces if all(sizes)]
                if sum(dict(filled).values()) != math.prod(stored.shape):
                    raise ValueError(f"the pieces of {key} do not make up the whole tensor")

    @contextmanager
    def well_formed(self) -> Iterator[None]:
        """Blame the checkpoint for what goes wrong in taking its content apart."""
        try:
            yield
        except (RunError, torch.OutOfMemoryError):
            raise
        except _MALFORMED as error:
            raise DamagedFileError(f"{self.path} is not a well-formed checkpoint ({error!r}).") from error

    def _decode(self, value: Any, like: Tensor | None = None) -> Any:
        seen: set[str] = set()

        def read(key: str) -> Tensor:
            if key in seen:  # a small file could otherwise ask for any number of copies
                raise ValueError(f"{key} is used twice")
            seen.add(key)
            stored = self._tensors[key]
            if like is None or stored.shape != like.shape:
                return stored[()].to(self.device if like is not None and stored.shape else "cpu", copy=True)
            tensor = torch.empty_like(like, dtype=stored.dtype, requires_grad=False)
            fill(tensor, stored)
            return tensor

        return decode(value, read, self.device)

    def shared(self) -> dict[str, Any]:
        with self.well_formed():
            shared = self._decode(self._parts[0]["shared"])
            check_schema(shared, _SHARED, self.path)
            if shared["progress"]["step"] != self.step:
                raise ValueError("its state and its manifest are of different steps")
            return dict(shared)

    def own(self, rank: int) -> dict[str, Any]:
        with self.well_formed():
            own = self._decode(self._parts[rank]["own"])
            check_schema(own, {"feed": dict, "totals": dict, "callbacks": dict}, self.path)
            for name, (kind, *numbers) in own["totals"].items():
                check_schema([] if kind == "library" else numbers, [(None, is_number)], self.path, name)
            return dict(own)

    def _section(self, section: str) -> dict[str, Any]:
        return {name: tree for part in self._parts for name, tree in part["named"].get(section, {}).items()}

    def named(self, section: str, like: Mapping[str, Tensor]) -> dict[str, Any]:
        """The state stored under these names. Tensors shaped as their parameter are sharded as it is."""
        with self.well_formed():
            return {
                name: self._decode(tree, like[name]) for name, tree in self._section(section).items() if name in like
            }

    def weights(self, *, averaged: bool) -> dict[str, StoredTensor]:
        """The model's tensors, tied ones under each of their names. `averaged` gives the ones it is evaluated with."""
        with self.well_formed():
            shared = self.shared()
            trees = self._section("model") | (
                self._section(shared["averaged"]) if averaged and shared["averaged"] else {}
            )
            tensors = {name: self._tensors[tree["tensor"][0]] for name, tree in trees.items()}
            return tensors | {alias: tensors[name] for alias, name in shared["aliases"].items() if name in tensors}
