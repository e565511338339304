"""A copy of the state to save, which is all that training has to wait for."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.codec import encode
from framework.core.tensors import is_sharded, local, region


@dataclass
class State:
    # By section, then by the name of a parameter or buffer. It may be sharded, and loads into any layout.
    named: dict[str, dict[str, Any]]
    shared: dict[str, Any]  # the same on all ranks
    own: dict[str, Any]  # this rank's


class Snapshot:
    """The buffers are kept for the next save: filling fresh memory takes several times as long."""

    def __init__(self, rank: int, writes: Callable[[str, Tensor], bool]):
        self.rank, self.writes = rank, writes
        self.tensors: dict[str, Tensor] = {}
        self._part: dict[str, Any] = {}
        self._copied: Any = None

    def take(self, state: State) -> None:
        sources: dict[str, Tensor] = {}
        part: dict[str, Any] = {"own": encode(state.own, f"rank-{self.rank}", sources), "named": {}}
        if self.rank == 0:
            part["shared"] = encode(state.shared, "shared", sources)
        for section, trees in state.named.items():
            encoded = part["named"][section] = {}
            for name, tree in trees.items():
                found: dict[str, Tensor] = {}
                encoded[name] = encode(tree, f"{section}/{name}", found)
                sources |= {key: tensor for key, tensor in found.items() if self.writes(name, tensor)}
        part["shards"] = {
            key: [list(tensor.shape), [each.start for each in region(tensor)]]
            for key, tensor in sources.items()
            if is_sharded(tensor)
        }
        self._part = part
        self._copy({key: local(tensor) for key, tensor in sources.items()})

    def _copy(self, sources: dict[str, Tensor]) -> None:
        old, self.tensors = self.tensors, {}
        for key, source in sources.items():
            buffer = old.pop(key, None)
            if buffer is None or buffer.shape != source.shape or buffer.dtype != source.dtype:
                buffer = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
            self.tensors[key] = buffer.copy_(source, non_blocking=True)
        if any(source.is_cuda for source in sources.values()):
            self._copied = torch.cuda.current_stream().record_event()

    def ready(self) -> bytes:
        """Wait for the copies to arrive, and give the JSON that describes them."""
        if self._copied:
            self._copied.synchronize()
        return json.dumps(self._part, separators=(",", ":")).encode()
