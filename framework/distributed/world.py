"""This rank's device, and the collectives that keep ranks in step."""

import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from framework.core.errors import ConfigError, PeerError, RunError, require

T = TypeVar("T")

# Up to this many bytes in all, sending a copy to every rank beats a ring: it takes one round of messages.
_DIRECT_BYTES = 2**20
_FIRST_ROUND = 2048


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name.partition(":")[0] in ("cpu", "cuda"), f"device cannot be {name!r}. Choose auto, cpu or cuda.")
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    index = (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise ConfigError(f"device={name} needs GPU {index}, but {torch.cuda.device_count()} are visible.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def polite_threads() -> Iterator[None]:
    """Threads started in here do not pre-empt others as they wake. gloo's would take a busy core from the thread
    that holds the lock it needs, and spin there for a millisecond.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # some sandboxes know only the one policy
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def connect(device: torch.device, timeout: float) -> bool:
    """Form the process group that the environment describes. True if this call formed it."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return False
    limit = timedelta(seconds=timeout)
    store, rank, size = next(dist.rendezvous("env://", timeout=max(limit, timedelta(minutes=5))))
    store = dist.PrefixStore(_name_of_attempt(store, rank, size), store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    with polite_threads():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    return True


def _name_of_attempt(store: Any, rank: int, size: int) -> str:
    """After a restart, the agent's store still holds the addresses of the dead ranks, so each attempt needs keys
    of its own. Each machine's agent counts restarts by itself, so the others take a ticket and ask the leader.
    """
    if rank:
        name: str = store.get(f"answer-{store.add('tickets', 1)}").decode()
        store.add(name, 1)
        return name
    name, answered = f"attempt-{store.add('attempts', 1)}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (present := store.add(name, 0)) < size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"Only {present + 1} of {size} ranks had started after {store.timeout}.")
        for _ in range(store.add("tickets", 0) - answered):
            answered += 1
            store.set(f"answer-{answered}", name)
        time.sleep(0.002)
    return name


class World:
    """Tensors on the device travel over the default group, and Python values over gloo."""

    def __init__(self, device: torch.device, timeout: float = 600):
        self.device, self.timeout = device, timedelta(seconds=timeout)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_rank0 = self.rank == 0
        self._host: Any = None
        if self.size > 1:
            with polite_threads():
                self._host = dist.new_group(backend="gloo", timeout=self.timeout)

    def new_group(self) -> "World":
        """The same ranks on a group of their own, for another thread."""
        return World(self.device, self.timeout.total_seconds())

    def all_gather_object(self, value: T) -> list[T]:
        """List every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        message = len(payload).to_bytes(8) + payload
        parts = self._exchange(message[:_FIRST_ROUND], _FIRST_ROUND)
        excess = max(int.from_bytes(part[:8]) for part in parts) + 8 - _FIRST_ROUND
        if excess > 0:
            parts = [a + b for a, b in zip(parts, self._exchange(message[_FIRST_ROUND:], excess))]
        return [pickle.loads(part[8:]) for part in parts]

    def _exchange(self, message: bytes, length: int) -> list[bytes]:
        sent = torch.from_numpy(np.tile(np.frombuffer(message.ljust(length), np.uint8), (self.size, 1)))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._host)
        return [row.tobytes() for row in received.numpy()]

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on the leader, and nothing elsewhere. For large values."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_rank0 else []
        dist.gather_object(value, values or None, dst=0, group=self._host)
        return values

    def run_on_all_ranks(self, action: Callable[[], T]) -> list[T]:
        """Do something on every rank, and list the results. If it fails on one rank, it fails on all."""
        try:
            value = action()
        except Exception as error:
            self.all_gather_object(
                (None, error if isinstance(error, RunError) else PeerError(f"Rank {self.rank} failed."))
            )
            raise
        results: list[tuple[Any, Any]] = self.all_gather_object((value, None))
        for _, failure in results:
            if failure:
                raise failure
        return [value for value, _ in results]

    def broadcast_from_rank0(self, action: Callable[[], T]) -> T:
        """Do something on the leader alone, and share its result or failure."""
        first: Any = self.run_on_all_ranks(lambda: action() if self.is_rank0 else None)[0]
        return first

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Add a tensor up over all ranks, in place. Every rank gets the same bits."""
        if self.size == 1:
            return tensor
        if tensor.is_cpu and tensor.nbytes * self.size <= _DIRECT_BYTES:
            sent = tensor.expand(self.size, *tensor.shape).contiguous()
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=self._host)
            return torch.sum(received, 0, out=tensor)
        dist.all_reduce(tensor)
        return tensor

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor


@contextmanager
def joined(device_name: str, timeout: float) -> Iterator[World]:
    device = choose_device(device_name)
    formed = connect(device, timeout)
    yield World(device, timeout)
    if formed:  # not after a failure: tearing down would wait for ranks that never come
        dist.destroy_process_group()
