"""Python state as JSON plus tensors. Unlike a pickle, reading it back can run no code."""

import base64
from collections import Counter, deque
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core.errors import RunError

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON values stay as they are. Anything else becomes `{tag: content}`, and tensors go to `tensors`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        return {"numpy": [value.dtype.str, value.shape, _text(value.tobytes()), isinstance(value, np.generic)]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[path] = value.detach().to_dense()
        return {"tensor": [path, value.is_cpu, value.is_sparse]}
    if isinstance(value, Mapping):
        pairs = [[encode(key, path, {}), encode(item, f"{path}/{_label(key)}", tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set | frozenset | deque):
        if all(type(item) in (int, float, str) for item in value):
            items = list(value)
        else:
            items = [encode(item, f"{path}/{place}", tensors) for place, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return next(({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if isinstance(value, Fraction):
        return {"fraction": [value.numerator, value.denominator]}
    if isinstance(value, PurePath):
        return str(value)
    raise RunError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. State may consist of numbers, "
        "strings, bytes, tensors, numpy arrays, and lists, tuples, sets and dicts of those."
    )


def _label(key: Any) -> str:
    return key if isinstance(key, str) and "/" not in key else f"<{key!r}>"


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(value: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode(item, read, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        key, on_cpu, sparse = content
        tensor = read(key)
        if not on_cpu and tensor.is_cpu:
            tensor = tensor.to(device)
        return tensor.to_sparse(1) if sparse is True else tensor
    if tag in ("dict", "counter"):
        mapping = dict(decode(content, read, device))
        return Counter(mapping) if tag == "counter" else mapping
    if tag == "numpy":
        dtype, shape, data, scalar = content
        array = np.frombuffer(base64.b64decode(data), np.dtype(dtype)).reshape(shape).copy()
        return array[()] if scalar else array
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "deque":
        return deque(decode(content[0], read, device), content[1])
    if tag == "fraction":
        return Fraction(int(content[0]), int(content[1]))
    return _COLLECTIONS[tag](decode(content, read, device))
