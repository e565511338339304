"""Putting buffers, such as BatchNorm's statistics, back after a skipped update."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from framework.core.tensors import flatten, scatter


class BufferBackup:
    """Covers the buffers in the model's state dict. They are copied end to end, a few kernels a step."""

    def __init__(self, model: nn.Module):
        self._slots = [
            (module._buffers, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and not buffer.is_meta and name not in module._non_persistent_buffers_set
        ]
        self._before: list[Tensor] = []
        self._shapes: list[list[torch.Size]] = []

    def __bool__(self) -> bool:
        return bool(self._slots)

    def _by_dtype(self) -> list[list[Tensor]]:
        alike: dict[torch.dtype, list[Tensor]] = {}
        for owner, name in self._slots:  # looked up each time, because a module may assign a new tensor
            if (buffer := owner[name]) is not None:
                alike.setdefault(buffer.dtype, []).append(buffer.data)
        return list(alike.values())

    def remember(self) -> None:
        lists = self._by_dtype()
        self._before, self._shapes = [flatten(each) for each in lists], _shapes(lists)

    def keep_if(self, ok: Tensor, share: Callable[[Tensor], Tensor]) -> None:
        """`share` gives all replicas the values of the first."""
        lists = self._by_dtype()
        if _shapes(lists) == self._shapes:  # a buffer that sizes itself has no earlier value to return to
            for buffers, before in zip(lists, self._before):
                scatter(share(torch.where(ok, flatten(buffers), before)), buffers)


def _shapes(lists: list[list[Tensor]]) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in tensors] for tensors in lists]
