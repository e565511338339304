"""Writing each example's output once and in order: safetensors for tensors, JSON Lines for the rest."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core.errors import RunError
from framework.core.files import to_json
from framework.core.tensor_files import write_tensors

_PART_BYTES = 2**30


def columns(output: Any, size: int, name: str = "") -> dict[str, Any]:
    """A microbatch's output as named columns, each with a row per example."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif isinstance(output, tuple):
        output = dict(zip(getattr(output, "_fields", range(len(output))), output))
    if isinstance(output, Mapping):
        parts = [
            columns(value, size, f"{name}.{key}".lstrip(".")) for key, value in output.items() if value is not None
        ]
        return {key: column for part in parts for key, column in part.items()}
    name = name or "outputs"
    if isinstance(output, np.ndarray):
        output = torch.from_numpy(output) if output.dtype.kind in "biuf" else output.tolist()
    if not (isinstance(output, list) or (isinstance(output, Tensor) and output.ndim)) or len(output) != size:
        raise RunError(f"predict must return a row for each of the batch's {size} examples, but {name} does not.")
    return {name: output.detach().to("cpu", copy=True) if isinstance(output, Tensor) else output}


def _line(row: dict[str, Any]) -> str:
    try:
        return to_json(row, default=lambda value: value.tolist())
    except AttributeError as error:
        raise RunError(f"predict returned a {type(error.obj).__name__}, which JSON cannot hold.") from error


class Predictions:
    """Tensors whose rows differ in shape are stored an example at a time, as `NAME.INDEX`."""

    def __init__(self, directory: Path):
        self.directory, self.count, self.parts = directory, 0, 0
        self._names: list[str] | None = None
        self._tensors: dict[str, list[Tensor]] = {}
        self._first = self._bytes = 0

    def add(self, batch: dict[str, Any]) -> None:
        self._names = self._names or sorted(batch)
        if sorted(batch) != self._names:
            raise RunError(f"predict returned {sorted(batch)} for one batch and {self._names} for another.")
        plain = {name: column for name, column in batch.items() if not isinstance(column, Tensor)}
        if plain:
            with (self.directory / "predictions.jsonl").open("a", encoding="utf-8") as file:
                for row in zip(*plain.values()):
                    print(_line(dict(zip(plain, row))), file=file)
        for name in batch.keys() - plain.keys():
            self._tensors.setdefault(name, []).append(batch[name])
            self._bytes += batch[name].nbytes
        self.count += len(next(iter(batch.values()), ()))
        if self._bytes >= _PART_BYTES:
            self._write(f"predictions-{self.parts:05d}.safetensors")

    def close(self) -> None:
        if self._tensors:
            self._write(f"predictions-{self.parts:05d}.safetensors" if self.parts else "predictions.safetensors")

    def _write(self, name: str) -> None:
        tensors = {}
        for key, pieces in sorted(self._tensors.items()):
            if len({piece.shape[1:] for piece in pieces}) == 1:
                tensors[key] = torch.cat(pieces)
            else:
                rows = (row for piece in pieces for row in piece)
                tensors |= {f"{key}.{index}": row for index, row in enumerate(rows, self._first)}
        write_tensors(self.directory / name, tensors)
        self._tensors, self._first, self._bytes, self.parts = {}, self.count, 0, self.parts + 1
