"""Turning a list of examples into a batch."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from framework.core.errors import RunError
from framework.core.tasks import IGNORE_INDEX

Collate = Callable[[list[Any]], Any]
_Field = str | int | None  # a key or a place in a tuple, or None for an example that has no fields


def collate(examples: list[Any]) -> Any:
    """Stack examples as torch does by default. Dataclasses work too, and None and other objects stay in lists."""
    return _by_field(examples, None, _stack, lambda value: False)


@dataclasses.dataclass
class Pad:
    """A collate function that pads sequences along their first dimension, to the longest in the microbatch.

    Class targets (`labels`, `label`, or a tuple's last field) are padded with -100, which torch's losses ignore.

    Args:
        value: The padding of all other fields.
        values: The padding of particular fields, by key or by place in a tuple.
        multiple: Round the length up to a multiple of this.
        mask: The name of a field to add to mappings. It is true on the real positions of their first sequence.
    """

    value: float = 0
    values: Mapping[Any, float] = dataclasses.field(default_factory=dict)
    multiple: int = 1
    mask: str | None = None

    def __call__(self, examples: list[Any]) -> Any:
        if self.mask:
            firsts = [next(filter(_is_sequence, example.values())) for example in examples]
            masks = [torch.ones(len(sequence), dtype=torch.bool) for sequence in firsts]
            examples = [{**example, self.mask: mask} for example, mask in zip(examples, masks)]
        first = examples[0]
        ends_with_target = isinstance(first, tuple | list) and len(first) > 1 and not _is_sequence(first)
        target = len(first) - 1 if ends_with_target else "labels"
        return _by_field(examples, None, partial(self._pad, target), _is_sequence)

    def _pad(self, target: _Field, values: list[Any], field: _Field) -> Any:
        if not all(map(_is_sequence, values)):
            return _stack(values, field)
        rows = [torch.as_tensor(value) for value in values]
        longest = max(rows, key=len)
        length = math.ceil(len(longest) / self.multiple) * self.multiple
        padding = self.value
        if self.mask and field == self.mask:
            padding = False
        elif field in self.values:
            padding = self.values[field]
        elif field == "labels":
            padding = IGNORE_INDEX
        elif field in (target, "label"):
            if longest.dtype == torch.int64:
                padding = IGNORE_INDEX
            elif any(len(row) < length for row in rows):
                raise RunError(
                    f"The targets (field {field!r}) are not classes, so a loss such as MSELoss would count their "
                    f"padding. Write a task that leaves it out, and give Pad values: {{{field}: 0}}."
                )
        # An extra first row sets the length, and also the dtype, which an empty list lacks.
        template = longest.new_empty(length, *longest.shape[1:])
        return pad_sequence([template, *rows], batch_first=True, padding_value=padding)[1:]


def _by_field(
    values: list[Any], field: _Field, join: Callable[[list[Any], _Field], Any], is_leaf: Callable[[Any], bool]
) -> Any:
    """Walk the examples' common structure, and `join` the values that they have in each innermost field."""
    first = values[0]
    if isinstance(first, Tensor) or is_leaf(first) or any(value is None for value in values):
        return join(values, field)
    if isinstance(first, Mapping):
        mapping = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key in first:
            mapping[key] = _by_field([value[key] for value in values], key, join, is_leaf)
        return mapping
    if isinstance(first, tuple | list):
        if any(len(value) != len(first) for value in values):
            raise _unequal_lengths(field)
        items = [_by_field(list(column), place, join, is_leaf) for place, column in enumerate(zip(*values))]
        return type(first)(*items) if hasattr(first, "_fields") else items
    if dataclasses.is_dataclass(first):
        record = copy.copy(first)
        for member in dataclasses.fields(first):
            column = [getattr(value, member.name) for value in values]
            object.__setattr__(record, member.name, _by_field(column, member.name, join, is_leaf))
        return record
    return join(values, field)


def _stack(values: list[Any], field: _Field) -> Any:
    """Stack numeric values into a tensor, and leave any others in their list."""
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
            raise _unequal_lengths(field) from error
        raise


def _unequal_lengths(field: _Field) -> RunError:
    where = "" if field is None else f" in field {field!r}"
    return RunError(f"Examples differ in length{where}. Pad them with data.collate: {{_target_: framework.Pad}}.")


def _is_sequence(value: Any) -> bool:
    """Return whether a value is an array or a list of numbers, and not a list of an example's fields."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list) and (not value or isinstance(value[0], int | float) or type(value[0]) is list)
