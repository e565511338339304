"""Turning a list of examples into a batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from framework.core.errors import RunError
from framework.core.tasks import IGNORED

Join = Callable[[list[Any], Any], Any]


def collate(examples: list[Any]) -> Any:
    """torch's default, which also takes `None`, dataclasses and objects that it leaves in a list."""
    return _by_field(examples, None, _stack, lambda value: False)


def _by_field(values: list[Any], name: Any, join: Join, is_leaf: Callable[[Any], bool]) -> Any:
    first = values[0]
    if isinstance(first, Tensor) or is_leaf(first) or any(value is None for value in values):
        return join(values, name)
    if isinstance(first, Mapping):
        fields: Any = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in first:
            fields[key] = _by_field([value[key] for value in values], key, join, is_leaf)
        return fields
    if isinstance(first, tuple | list):
        if any(len(value) != len(first) for value in values):
            raise _ragged(name)
        items = [_by_field(list(column), place, join, is_leaf) for place, column in enumerate(zip(*values))]
        return type(first)(*items) if hasattr(first, "_fields") else items
    if dataclasses.is_dataclass(first):
        record = copy.copy(first)
        for field in dataclasses.fields(first):
            column = [getattr(value, field.name) for value in values]
            object.__setattr__(record, field.name, _by_field(column, field.name, join, is_leaf))
        return record
    return join(values, name)


def _ragged(name: Any) -> RunError:
    where = "" if name is None else f" in field {name!r}"
    return RunError(f"Examples differ in length{where}. Pad them with data.collate: {{_target_: framework.Pad}}.")


def _stack(values: list[Any], name: Any) -> Any:
    first = values[0]
    numeric = isinstance(first, Tensor | int | float) or (
        isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"
    )
    if not numeric or any(value is None for value in values):
        return values
    try:
        return torch.stack(values) if isinstance(first, Tensor) else default_collate(values)
    except RuntimeError as error:
        if len({tuple(np.shape(value)) for value in values}) > 1:
            raise _ragged(name) from error
        raise


@dataclasses.dataclass
class Pad:
    """Pads sequences along their first dimension, to the longest or the next multiple of `multiple`.

    `values` gives the padding of particular fields, by key or by place in a tuple. Targets (`labels`, `label`,
    or a tuple's last field) get -100, which torch's class losses ignore, and the rest get `value`. `mask` names
    a field to add to mappings, which is true on the real positions of their first sequence.
    """

    value: float = 0
    values: Mapping[Any, float] = dataclasses.field(default_factory=dict)
    multiple: int = 1
    mask: str | None = None

    def __call__(self, examples: list[Any]) -> Any:
        if self.mask:
            examples = [{**example, self.mask: _ones(example)} for example in examples]
        first = examples[0]
        paired = isinstance(first, tuple | list) and len(first) > 1 and not _is_sequence(first)
        return _by_field(examples, None, partial(self._join, len(first) - 1 if paired else "labels"), _is_sequence)

    def _join(self, target: Any, values: list[Any], name: Any) -> Any:
        if not all(map(_is_sequence, values)):
            return _stack(values, name)
        rows = [torch.as_tensor(value) for value in values]
        longest = max(rows, key=len)
        length = -(-len(longest) // self.multiple) * self.multiple
        padding = IGNORED if name == "labels" else self.value
        if self.mask and name == self.mask:
            padding = False
        elif name in self.values:
            padding = self.values[name]
        elif name in (target, "label") and name != "labels":
            if longest.dtype == torch.int64:
                padding = IGNORED
            elif any(len(row) < length for row in rows):
                raise RunError(
                    f"The targets (field {name!r}) are not classes, so a loss such as MSELoss would count their "
                    f"padding. Write a task that leaves it out, and give Pad values: {{{name}: 0}}."
                )
        # The extra row sets the length, and the dtype, which an empty list lacks.
        ruler = longest.new_empty(length, *longest.shape[1:])
        return pad_sequence([ruler, *rows], batch_first=True, padding_value=padding)[1:]


def _is_sequence(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list) and (not value or isinstance(value[0], int | float) or type(value[0]) is list)


def _ones(example: Mapping[str, Any]) -> Tensor:
    return torch.ones(len(next(filter(_is_sequence, example.values()))), dtype=torch.bool)
