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

Columns = dict[str, Tensor | list[Any]]

_FILE_BYTES = 2**30  # Tensors are held in memory up to this size, and then written to a file of their own.


def columns(output: Any, size: int, name: str = "") -> Columns:
    """Return the output for a microbatch as columns on the host, each with `size` rows. Nested names get dots."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif isinstance(output, tuple):
        output = dict(zip(getattr(output, "_fields", range(len(output))), output))
    if isinstance(output, Mapping):
        found: Columns = {}
        for key, value in output.items():
            if value is not None:
                found |= columns(value, size, f"{name}.{key}".lstrip("."))
        return found
    name = name or "outputs"
    if isinstance(output, np.ndarray):
        output = torch.from_numpy(output) if output.dtype.kind in "biuf" else output.tolist()
    has_rows = isinstance(output, list) or (isinstance(output, Tensor) and output.ndim > 0)
    if not has_rows or len(output) != size:
        raise RunError(f"predict must return a row for each of the batch's {size} examples, but {name} does not.")
    return {name: output.detach().to("cpu", copy=True) if isinstance(output, Tensor) else output}


class Predictions:
    """Writes one dataset's predictions into a folder. Rows of differing shapes are stored singly, as `NAME.INDEX`."""

    def __init__(self, directory: Path):
        self.directory = directory
        self.count = 0  # examples added
        self._names: list[str] | None = None
        self._files_written = 0
        self._examples_written = 0
        self._pending: dict[str, list[Tensor]] = {}
        self._pending_bytes = 0

    def add(self, batch: Columns) -> None:
        """Append the `columns` of the next microbatch."""
        self._names = self._names or sorted(batch)
        if sorted(batch) != self._names:
            raise RunError(f"predict returned {sorted(batch)} for one batch and {self._names} for another.")
        lists = {}
        for name, column in batch.items():
            if isinstance(column, Tensor):
                self._pending.setdefault(name, []).append(column)
                self._pending_bytes += column.nbytes
            else:
                lists[name] = column
        if lists:
            with (self.directory / "predictions.jsonl").open("a", encoding="utf-8") as file:
                for row in zip(*lists.values()):
                    print(_json_line(dict(zip(lists, row))), file=file)
        self.count += len(next(iter(batch.values()), ()))
        if self._pending_bytes >= _FILE_BYTES:
            self._write_pending(numbered=True)

    def close(self) -> None:
        """Write the tensors that are still held in memory."""
        if self._pending:
            self._write_pending(numbered=self._files_written > 0)

    def _write_pending(self, *, numbered: bool) -> None:
        tensors = {}
        for name, pieces in sorted(self._pending.items()):
            if len({piece.shape[1:] for piece in pieces}) == 1:
                tensors[name] = torch.cat(pieces)
            else:
                rows = (row for piece in pieces for row in piece)
                tensors |= {f"{name}.{index}": row for index, row in enumerate(rows, self._examples_written)}
        number = f"-{self._files_written:05d}" if numbered else ""
        write_tensors(self.directory / f"predictions{number}.safetensors", tensors)
        self._files_written += 1
        self._examples_written = self.count
        self._pending = {}
        self._pending_bytes = 0


def _json_line(row: dict[str, Any]) -> str:
    try:
        return to_json(row, default=lambda value: value.tolist())
    except AttributeError as error:
        raise RunError(f"predict returned a {type(error.obj).__name__}, which JSON cannot hold.") from error
