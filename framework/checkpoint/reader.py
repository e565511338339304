"""Reading a checkpoint, on any number of ranks and with any sharding.

Each rank wrote its tensors to rank-N.safetensors, and the rest of its state, encoded by `codec`, to rank-N.json:

- `shared` is the state that is the same on all ranks. Only rank 0 writes it.
- `own` is the state of that rank alone.
- `named` has sections, such as `model` and `optimizer`, that hold state by the name of a parameter or buffer.
- `shards` has, for each tensor of which the rank wrote only a piece, the whole shape and the piece's offsets.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.codec import decode
from framework.checkpoint.manifest import read_manifest
from framework.core.errors import DamagedFileError, RunError
from framework.core.files import COUNT, check_schema, is_number, read_json_object
from framework.core.tensor_files import Piece, SafetensorsFiles, StoredTensor
from framework.core.tensors import copy_local_

_RANK_SCHEMA = {"own": dict, "named": {str: dict}, "shards": {str: [[COUNT]]}}
_OWN_SCHEMA = {"feed": dict, "totals": dict, "callbacks": dict}
_SHARED_SCHEMA = {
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
# What Python and torch raise when they are given data of the wrong kind or shape.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


class Checkpoint:
    """One saved step. Tensors are read only when they are asked for, and no method is a collective.

    Call `manifest.verify` first: this class checks that the content makes sense, but not the checksums. The tensors
    that were not on the CPU when they were saved go to `device`.
    """

    def __init__(self, path: Path, device: torch.device):
        manifest = read_manifest(path)
        self.path = path
        self.device = device
        self.step: int = manifest["step"]
        self.ranks: int = manifest["ranks"]  # how many wrote it
        self._rank_states = [read_json_object(path / f"rank-{rank}.json", limit=2**32) for rank in range(self.ranks)]
        self._shared_is_checked = False
        with self.well_formed():
            self._tensors = self._index_tensors()

    @contextmanager
    def well_formed(self) -> Iterator[None]:
        """Turn the errors that malformed content causes, such as a `KeyError`, into a `DamagedFileError`."""
        try:
            yield
        except (RunError, torch.OutOfMemoryError):
            raise
        except _MALFORMED as error:
            raise DamagedFileError(f"{self.path} is not a well-formed checkpoint ({error!r}).") from error

    def shared(self) -> dict[str, Any]:
        """Return the state that is the same on all ranks. Each call gives a fresh copy, which the caller may change."""
        with self.well_formed():
            shared = self._decode(self._rank_states[0]["shared"])
            if not self._shared_is_checked:
                check_schema(shared, _SHARED_SCHEMA, self.path)
                if "roll_back" in shared:
                    check_schema(shared["roll_back"], COUNT, self.path, "roll_back")
                if shared["progress"]["step"] != self.step:
                    raise ValueError("its state and its manifest are of different steps")
                self._shared_is_checked = True
            return dict(shared)

    def own(self, rank: int) -> dict[str, Any]:
        """Return the state that belonged to one rank alone."""
        with self.well_formed():
            own = self._decode(self._rank_states[rank]["own"])
            check_schema(own, _OWN_SCHEMA, self.path)
            for name, (kind, *numbers) in own["totals"].items():
                if kind != "library":  # The state of a torchmetrics object can be anything.
                    check_schema(numbers, [(None, is_number)], self.path, name)
            return dict(own)

    def named(self, section: str, like: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return a section's state for the parameters in `like`. Tensors of a parameter's shape are sharded like it."""
        with self.well_formed():
            stored = self._section(section)
            return {name: self._decode(encoded, like[name]) for name, encoded in stored.items() if name in like}

    def weights(self, *, averaged: bool) -> dict[str, StoredTensor]:
        """Return the model's tensors, with tied ones under each of their names.

        With `averaged`, they are those that the model was evaluated with, such as a moving average if it kept one.
        """
        with self.well_formed():
            shared = self.shared()
            stored = self._section("model")
            if averaged and shared["averaged"]:
                stored |= self._section(shared["averaged"])
            tensors = {}
            for name, encoded in stored.items():
                key, *_ = encoded["tensor"]
                tensors[name] = self._tensors[key]
            return tensors | {alias: tensors[name] for alias, name in shared["aliases"].items() if name in tensors}

    def _index_tensors(self) -> dict[str, StoredTensor]:
        """Find each tensor's pieces in the files of all ranks."""
        files = SafetensorsFiles()
        tensors: dict[str, StoredTensor] = {}
        for rank, state in enumerate(self._rank_states):
            check_schema(state, _RANK_SCHEMA, self.path / f"rank-{rank}.json")
            path = self.path / f"rank-{rank}.safetensors"
            for key, written in files.tensors(path).items():
                shape, offsets = state["shards"].get(key, (written.shape, [0] * len(written.shape)))
                tensor = tensors.setdefault(key, replace(written, shape=tuple(shape), pieces=[]))
                tensor.pieces.append(Piece(path, tuple(offsets), written.shape))
        for tensor in tensors.values():
            _check_pieces(tensor)
        return tensors

    def _section(self, section: str) -> dict[str, Any]:
        """Merge a section over the ranks, because each pipeline stage wrote only its own names."""
        return {name: each for state in self._rank_states for name, each in state["named"].get(section, {}).items()}

    def _decode(self, encoded: Any, parameter: Tensor | None = None) -> Any:
        """Decode a value, and read its tensors. Those of a parameter's state go where the parameter is."""
        seen: set[str] = set()

        def read(key: str) -> Tensor:
            if key in seen:  # A small file could otherwise ask for any number of copies.
                raise ValueError(f"{key} is used twice")
            seen.add(key)
            stored = self._tensors[key]
            if parameter is not None and stored.shape == parameter.shape:
                tensor = torch.empty_like(parameter, dtype=stored.dtype, requires_grad=False)
                copy_local_(tensor, stored)
                return tensor
            on_device = parameter is not None and stored.shape != ()  # Optimizers may keep a step count on the CPU.
            return stored[()].to(self.device if on_device else "cpu", copy=True)

        return decode(encoded, read, self.device)


def _check_pieces(tensor: StoredTensor) -> None:
    """Refuse pieces that leave part of a tensor unwritten, or that claim a far larger tensor than they hold."""
    shapes = {}  # by offsets, because several ranks may have written the same piece
    for piece in tensor.pieces:
        spans = zip(piece.offsets, piece.shape, tensor.shape, strict=True)
        if all(piece.shape):  # A rank's piece is empty if the tensor has fewer rows than there are ranks.
            if any(offset + size > limit for offset, size, limit in spans):
                raise ValueError(f"a piece of {tensor.key} lies outside it")
            shapes[piece.offsets] = piece.shape
    if sum(map(math.prod, shapes.values())) != math.prod(tensor.shape):
        raise ValueError(f"the pieces of {tensor.key} do not make up the whole tensor")
    # Sharding cuts a tensor into a grid, so along each dimension any two pieces either coincide or lie apart.
    for dim in range(len(tensor.shape)):
        bounds = sorted({(offsets[dim], offsets[dim] + shape[dim]) for offsets, shape in shapes.items()})
        if any(start < end for (_, end), (start, _) in pairwise(bounds)):
            raise ValueError(f"the pieces of {tensor.key} overlap")
