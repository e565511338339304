"""Nested batches, and tensors that may be sharded."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each tensor, and to each other object with a `to` method. The rest passes through."""
    if isinstance(tree, Tensor | PackedSequence):
        return change(tree)
    if isinstance(tree, MutableMapping):
        same = copy.copy(tree)
        for key, value in tree.items():
            same[key] = map_tensors(value, change)
        return same
    if isinstance(tree, Mapping):
        return {key: map_tensors(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tensors(item, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_tensors(getattr(tree, field.name), change))
        return record
    return change(tree) if callable(getattr(tree, "to", None)) else tree


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor for an isinstance check would cost every run half a second.
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return getattr(tensor, "_local_tensor", tensor)


def whole(tensor: Any) -> Tensor:
    """The full tensor. All ranks that hold a part must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def region(tensor: Any) -> tuple[slice, ...]:
    """Where this rank's part lies in the full tensor."""
    if not is_sharded(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, local(tensor).shape))


@torch.no_grad()
def fill(tensor: Tensor, full: Any) -> None:
    """Copy this rank's part of `full`, which is a tensor or anything that slices like one."""
    if local(tensor).numel():
        local(tensor).copy_(full[region(tensor)])


@lru_cache(maxsize=256)
def constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A scalar that must not be changed. An operation on a Python number takes twice as long as one on this."""
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


def read_numbers(values: list[Any]) -> list[Any]:
    """Turn the scalar tensors in a list into Python numbers, with one read per dtype and device."""
    places: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            places.setdefault((value.dtype, value.device), []).append(place)
    numbers = list(values)
    for alike in places.values():
        for place, number in zip(alike, torch.stack([values[place] for place in alike]).tolist()):
            numbers[place] = number
    return numbers


def flatten(tensors: list[Tensor]) -> Tensor:
    """A copy of the tensors, end to end."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def scatter(flat: Tensor, tensors: list[Tensor]) -> None:
    torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))
