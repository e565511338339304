"""Turning Python state into JSON and tensors, and back. Unlike unpickling, decoding can run no code.

Numbers, strings, None and lists stay as they are. Anything else becomes a JSON object with one key, `{tag: content}`.
"""

import base64
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core.errors import RunError

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_PLAIN_NUMPY_KINDS = "biufcSUmM"  # numbers, text and times, but not objects or records


def encode(value: object, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return the JSON form of a value, and add the tensors in it to `tensors`.

    `path` names the value, as in `optimizer/head.weight`. It begins the keys of its tensors, and any error message.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _PLAIN_NUMPY_KINDS:
        return {"numpy": [value.dtype.str, value.shape, _base64(value.tobytes()), isinstance(value, np.generic)]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[path] = value.detach().to_dense()
        return {"tensor": [path, value.is_cpu, value.is_sparse]}
    if isinstance(value, Mapping):
        pairs = [[encode(key, path, {}), encode(item, f"{path}/{_label(key)}", tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list):
        return _encode_items(value, path, tensors)
    if isinstance(value, deque):
        return {"deque": [_encode_items(value, path, tensors), value.maxlen]}
    for tag, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {tag: _encode_items(value, path, tensors)}
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if isinstance(value, Fraction):
        return {"fraction": [value.numerator, value.denominator]}
    if isinstance(value, PurePath):
        return str(value)
    raise RunError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. State may consist of numbers, "
        "strings, bytes, tensors, numpy arrays, and lists, tuples, sets and dicts of those."
    )


def _encode_items(items: Collection[object], path: str, tensors: dict[str, Tensor]) -> list[Any]:
    if all(type(item) in (int, float, str) for item in items):  # a shortcut for long lists, such as a random state
        return list(items)
    return [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(items)]


def _label(key: object) -> str:
    """Return a mapping's key as one level of a path, such that the keys 1 and "1" stay apart."""
    return key if isinstance(key, str) and "/" not in key else f"<{key!r}>"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(value: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    """Undo `encode`. `read` gives the tensor with a key; those that were not on the CPU are moved to `device`."""
    if isinstance(value, list):
        return [decode(item, read, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        key, was_on_cpu, was_sparse = content
        tensor = read(key)
        if not was_on_cpu and tensor.is_cpu:
            tensor = tensor.to(device)
        return tensor.to_sparse(1) if was_sparse is True else tensor
    if tag in ("dict", "counter"):
        mapping = dict(decode(content, read, device))
        return Counter(mapping) if tag == "counter" else mapping
    if tag == "numpy":
        dtype, shape, data, is_scalar = content
        array = np.frombuffer(base64.b64decode(data), np.dtype(dtype)).reshape(shape).copy()
        return array[()] if is_scalar else array
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "deque":
        items, maxlen = content
        return deque(decode(items, read, device), maxlen)
    if tag == "fraction":
        numerator, denominator = content
        return Fraction(int(numerator), int(denominator))
    return _COLLECTIONS[tag](decode(content, read, device))
