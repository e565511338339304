"""Putting buffers, such as BatchNorm's statistics, back after a skipped update."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from framework.compat.pytorch import persistent_buffer_slots
from framework.core.tensors import flatten, unflatten_into


class BufferBackup:
    """A copy of the buffers in a model's state dict. It is false if the model has none.

    The buffers of each dtype are copied end to end, so a step pays only a few kernels.
    """

    def __init__(self, model: nn.Module):
        self._slots = persistent_buffer_slots(model)
        self._copies: list[Tensor] = []
        self._shapes: list[list[torch.Size]] = []

    def __bool__(self) -> bool:
        return bool(self._slots)

    def remember(self) -> None:
        """Copy the buffers, before a step's forward passes change them."""
        lists = self._by_dtype()
        self._copies = [flatten(buffers) for buffers in lists]
        self._shapes = _shapes(lists)

    def keep_if(self, ok: Tensor, share: Callable[[Tensor], Tensor]) -> None:
        """Keep the new values if the boolean `ok` is true, and otherwise restore the remembered ones.

        The values then pass through `share`, which gives all data-parallel ranks those of the first.
        """
        lists = self._by_dtype()
        if _shapes(lists) != self._shapes:  # A buffer that has resized itself has no earlier value to return to.
            return
        for buffers, remembered in zip(lists, self._copies):
            unflatten_into(share(torch.where(ok, flatten(buffers), remembered)), buffers)

    def _by_dtype(self) -> list[list[Tensor]]:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for table, name in self._slots:
            buffer = table[name]  # It is looked up each time, because a module may assign a new tensor.
            if buffer is not None:
                by_dtype.setdefault(buffer.dtype, []).append(buffer.data)
        return list(by_dtype.values())


def _shapes(lists: list[list[Tensor]]) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in tensors] for tensors in lists]
