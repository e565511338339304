"""Helpers for tensors that lie in nested batches, or that may be sharded over ranks."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from framework.compat import pytorch

Region = tuple[slice, ...]  # a slice for each dimension; the empty tuple stands for the whole tensor

is_sharded = pytorch.is_dtensor
local_tensor = pytorch.local_tensor  # this rank's part of a tensor, which shares its memory


class TensorLike(Protocol):
    """A tensor, or something with a shape and a dtype whose values are only read when it is indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, region: Region, /) -> Tensor: ...


def map_tensors(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Copy nested mappings, lists, tuples and dataclasses, with `change` applied to each tensor in them.

    It is also applied to any other object that has a `to` method. Everything else passes through.
    """
    if isinstance(tree, Tensor | PackedSequence):
        return change(tree)
    if isinstance(tree, MutableMapping):
        mapping = copy.copy(tree)  # This keeps its class, such as a tokenizer's BatchEncoding.
        for key, value in tree.items():
            mapping[key] = map_tensors(value, change)
        return mapping
    if isinstance(tree, Mapping):
        return {key: map_tensors(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tensors(item, change) for item in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*items) if is_named_tuple else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_tensors(getattr(tree, field.name), change))  # even if frozen
        return record
    return change(tree) if callable(getattr(tree, "to", None)) else tree


def full_tensor(tensor: Any) -> Tensor:
    """Return the full tensor. For a sharded one this is a collective of the ranks that hold its parts."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_region(tensor: Tensor) -> Region:
    """Return where this rank's part lies in the full tensor."""
    offsets = pytorch.shard_offsets(tensor) if is_sharded(tensor) else (0,) * tensor.ndim
    return tuple(slice(start, start + size) for start, size in zip(offsets, local_tensor(tensor).shape))


@torch.no_grad()
def copy_local_(tensor: Tensor, full: TensorLike) -> None:
    """Copy this rank's part of `full` into the tensor, without reading the rest of `full`."""
    if local_tensor(tensor).numel():
        local_tensor(tensor).copy_(full[local_region(tensor)])


@lru_cache(maxsize=256)
def constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a shared scalar tensor, which must not be changed. An operator on a Python number takes twice as long."""
    with torch.inference_mode(False):  # A tensor made in inference mode could not be used for training later.
        return torch.full((), value, dtype=dtype, device=device)


def read_numbers(values: list[Any]) -> list[Any]:
    """Return the list with its scalar tensors as Python numbers. It waits once for each dtype and device."""
    groups: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            groups.setdefault((value.dtype, value.device), []).append(index)
    numbers = list(values)
    for indices in groups.values():
        stacked = torch.stack([values[index] for index in indices])
        for index, number in zip(indices, stacked.tolist()):
            numbers[index] = number
    return numbers


def flatten(tensors: list[Tensor]) -> Tensor:
    """Return a copy of the tensors, laid end to end in one dimension."""
    flat = pytorch.flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat  # Of a single tensor, torch returns a view.


def unflatten_into(flat: Tensor, tensors: list[Tensor]) -> None:
    """Copy the values of a tensor that `flatten` laid out back into the tensors."""
    pytorch.foreach_copy_(tensors, pytorch.unflatten_dense_tensors(flat, tensors))
