"""A copy of the state to save, in host memory. Making it is all that training has to wait for."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.codec import encode
from framework.core.tensors import is_sharded, local_region, local_tensor


@dataclass
class State:
    """A run's state, in the three sections of a checkpoint's files."""

    named: dict[str, dict[str, Any]]  # By part, then by parameter name. It may be sharded, and loads into any layout.
    shared: dict[str, Any]  # the same on all ranks
    own: dict[str, Any]  # this rank's


class StagedState:
    """What this rank will write. Its buffers are kept for the next save, because fresh memory fills far more slowly.

    Args:
        owns: Says whether this rank is the one to write its part of a tensor that belongs to a parameter's name.

    Attributes:
        tensors: The copies, by their keys in the safetensors file.
    """

    def __init__(self, rank: int, owns: Callable[[str, Tensor], bool]):
        self.tensors: dict[str, Tensor] = {}
        self._rank = rank
        self._owns = owns
        self._description: dict[str, Any] = {}
        self._copied: torch.Event | None = None

    def copy_from(self, state: State) -> None:
        """Describe the state as JSON values, and start copying the tensors that this rank writes."""
        sources: dict[str, Tensor] = {}
        description: dict[str, Any] = {"own": encode(state.own, f"rank-{self._rank}", sources), "named": {}}
        if self._rank == 0:
            description["shared"] = encode(state.shared, "shared", sources)
        for part, by_parameter in state.named.items():
            encoded = description["named"][part] = {}
            for name, value in by_parameter.items():
                found: dict[str, Tensor] = {}
                encoded[name] = encode(value, f"{part}/{name}", found)
                sources |= {key: tensor for key, tensor in found.items() if self._owns(name, tensor)}
        description["shards"] = {
            key: [list(tensor.shape), [each.start for each in local_region(tensor)]]
            for key, tensor in sources.items()
            if is_sharded(tensor)
        }
        self._description = description
        self._copy({key: local_tensor(tensor) for key, tensor in sources.items()})

    def _copy(self, sources: dict[str, Tensor]) -> None:
        reusable, self.tensors = self.tensors, {}
        for key, source in sources.items():
            buffer = reusable.pop(key, None)
            if buffer is None or buffer.shape != source.shape or buffer.dtype != source.dtype:
                buffer = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
            self.tensors[key] = buffer.copy_(source, non_blocking=True)
        if any(source.is_cuda for source in sources.values()):
            self._copied = torch.cuda.current_stream().record_event()

    def wait_for_json(self) -> bytes:
        """Wait for the copies to arrive from the device, and return the JSON that describes the state."""
        if self._copied:
            self._copied.synchronize()
        return json.dumps(self._description, separators=(",", ":")).encode()
