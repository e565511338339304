"""This rank's device, its process groups, and the collectives that keep ranks in step."""

import copy
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from framework.compat.torch_distributed import forget_mesh_groups, get_timeout, set_timeout
from framework.core.errors import ConfigError, PeerError, RunError, require

T = TypeVar("T")

# On more than two ranks, and up to this size in all, a copy to every rank beats a ring: it takes one round of messages.
_DIRECT_SUM_BYTES = 2**20
_FIRST_MESSAGE_BYTES = 2048  # A pickled value that fits in this needs no second round.
_LENGTH_BYTES = 8


class World:
    """The ranks of a run, which may be just one. Every method that involves other ranks is collective.

    Tensors on the device travel over the default process group. Python values travel over a gloo group of the
    world's own, so that they never wait for a GPU. `timeout` is how many seconds a rank waits for the others.
    """

    def __init__(self, device: torch.device, timeout: float = 600, *, owns_default_group: bool = False):
        self.device = device
        self.timeout = timedelta(seconds=timeout)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_rank0 = self.rank == 0
        self._owned_groups: list[Any] = [dist.group.WORLD] if owns_default_group else []  # what `close` destroys
        self._on_close = ExitStack()  # what `close` does first
        self._host_group: dist.ProcessGroup | None = None
        self._open_host_group()

    def _open_host_group(self) -> None:
        if self.size > 1:
            with _polite_threads():
                self._host_group = self.new_subgroup([list(range(self.size))], "gloo")
            # A gloo group's threads and sockets last until the last reference to it is gone.
            self._on_close.callback(setattr, self, "_host_group", None)

    def new_group(self) -> "World":
        """Return the same ranks with a gloo group of their own, for another thread. It closes with this world."""
        other = copy.copy(self)
        other._open_host_group()
        return other

    def new_subgroup(self, rank_lists: list[list[int]], backend: str | None = None) -> dist.ProcessGroup | None:
        """Make a process group for each list of ranks, and return the one that this rank is in, if any."""
        group, _ = dist.new_subgroups_by_enumeration(rank_lists, self.timeout, backend)
        if group is not None:
            self._owned_groups.append(group)
        return group

    def new_mesh(self, degrees: dict[str, int]) -> DeviceMesh:
        """Arrange the ranks in a mesh with these axes, the outermost first."""
        with _polite_threads():
            mesh = init_device_mesh(self.device.type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        for group in dict.fromkeys(mesh.get_all_groups()):  # Nothing promises that each axis has a group of its own.
            if group is dist.group.WORLD:  # A mesh reuses the default group, which may be the caller's.
                self._on_close.callback(set_timeout, get_timeout(group, self.device), group)
            else:
                self._owned_groups.append(group)
            set_timeout(self.timeout, group)  # It would otherwise wait for torch's default of half an hour.
        self._on_close.callback(forget_mesh_groups, mesh, self._owned_groups)
        return mesh

    def keep(self, groups: Iterable[dist.ProcessGroup | None]) -> None:
        """Do not destroy these groups on closing, because something that outlives the run uses them."""
        for group in groups:
            if group in self._owned_groups:
                self._owned_groups.remove(group)

    def close(self) -> None:
        """Destroy the world's process groups. After a failure this could wait for ranks that never come."""
        self._on_close.close()
        if dist.group.WORLD in self._owned_groups:
            dist.destroy_process_group()  # This destroys all others too.
        else:
            for group in reversed(self._owned_groups):
                dist.destroy_process_group(group)
        self._owned_groups.clear()

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. Unlike torch's, this takes one round for a small value."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        message = len(payload).to_bytes(_LENGTH_BYTES) + payload
        messages = self._all_gather_bytes(message[:_FIRST_MESSAGE_BYTES], _FIRST_MESSAGE_BYTES)
        longest = _LENGTH_BYTES + max(int.from_bytes(each[:_LENGTH_BYTES]) for each in messages)
        if longest > _FIRST_MESSAGE_BYTES:
            tails = self._all_gather_bytes(message[_FIRST_MESSAGE_BYTES:], longest - _FIRST_MESSAGE_BYTES)
            messages = [head + tail for head, tail in zip(messages, tails)]
        return [pickle.loads(each[_LENGTH_BYTES:]) for each in messages]  # pickle ignores the padding.

    def _all_gather_bytes(self, message: bytes, length: int) -> list[bytes]:
        padded = np.frombuffer(message.ljust(length), np.uint8)
        sent = torch.from_numpy(np.tile(padded, (self.size, 1)))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._host_group)
        return [row.tobytes() for row in received.numpy()]

    def gather_object(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others. This suits large values."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_rank0 else []
        dist.gather_object(value, values or None, dst=0, group=self._host_group)
        return values

    def run_on_all_ranks(self, action: Callable[[], T]) -> list[T]:
        """Call `action` on every rank, and return all results. If it raises on one rank, this raises on all."""
        try:
            value = action()
        except Exception as error:
            shared = error if isinstance(error, RunError) else PeerError(f"Rank {self.rank} failed.")
            self.all_gather_object((None, shared))
            raise
        outcomes: list[tuple[T, RunError | None]] = self.all_gather_object((value, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [value for value, _ in outcomes]

    def broadcast_from_rank0(self, action: Callable[[], T]) -> T:
        """Call `action` on rank 0 alone, and return its result on every rank. If it raises, this raises on all."""
        results = self.run_on_all_ranks(lambda: action() if self.is_rank0 else None)
        return cast(T, results[0])

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks in place, and return it. Every rank gets the same bits."""
        if self.size == 1:
            return tensor
        if self.size > 2 and tensor.is_cpu and tensor.nbytes * self.size <= _DIRECT_SUM_BYTES:
            return self._sum_directly(tensor)
        dist.all_reduce(tensor)
        return tensor

    def _sum_directly(self, tensor: Tensor) -> Tensor:
        sent = tensor.expand(self.size, *tensor.shape).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._host_group)
        return torch.sum(received, 0, out=tensor)

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        """Take a tensor's elementwise maximum over all ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor


@contextmanager
def joined(device_name: str, timeout: float) -> Iterator[World]:
    """Yield the world of one run, on the device that the `device` setting names.

    On exit the current CUDA device is as before. After success, the process groups that the run made are destroyed.
    """
    device = choose_device(device_name)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        world = World(device, timeout, owns_default_group=connect(device, timeout))
        yield world
        world.close()


def choose_device(name: str) -> torch.device:
    """Return this rank's device for the `device` setting. The ranks of a machine take consecutive GPUs."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    require(name.partition(":")[0] in ("cpu", "cuda"), f"device cannot be {name!r}. Choose auto, cpu or cuda.")
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    index = (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise ConfigError(f"device={name} needs GPU {index}, but {torch.cuda.device_count()} are visible.")
    return torch.device("cuda", index)


def connect(device: torch.device, timeout: float) -> bool:
    """Form the default process group that the environment describes, if there is none. Return whether this did."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return False
    limit = timedelta(seconds=timeout)
    limit_to_start = max(limit, timedelta(minutes=5))
    store, rank, size = next(dist.rendezvous("env://", timeout=limit_to_start))
    # After a restart, the launcher's store still holds the addresses of the dead ranks, so each attempt needs keys
    # of its own. Each machine's launcher counts restarts by itself, so rank 0 names the attempt.
    attempt = _announce_attempt(store, size, limit_to_start) if rank == 0 else _ask_for_attempt(store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    with _polite_threads():
        dist.init_process_group(
            backend, store=dist.PrefixStore(attempt, store), rank=rank, world_size=size, timeout=limit
        )
    return True


def _ask_for_attempt(store: dist.Store) -> str:
    """Take a ticket that no earlier attempt can have answered, wait for rank 0's answer, and report as present."""
    ticket = store.add("tickets", 1)
    attempt = store.get(f"answer-{ticket}").decode()
    store.add(attempt, 1)
    return attempt


def _announce_attempt(store: dist.Store, size: int, limit: timedelta) -> str:
    """Name this attempt, and answer every ticket with that name until all other ranks are present."""
    attempt = f"attempt-{store.add('attempts', 1)}"
    answered = 0
    deadline = time.monotonic() + limit.total_seconds()
    while (present := store.add(attempt, 0)) < size - 1:  # Adding 0 reads a counter without waiting for it to exist.
        if time.monotonic() > deadline:
            raise RunError(f"Only {present + 1} of {size} ranks had started after {limit}.")
        for _ in range(store.add("tickets", 0) - answered):
            answered += 1
            store.set(f"answer-{answered}", attempt)
        time.sleep(0.002)
    return attempt


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Make the threads that are started in here not pre-empt others as they wake.

    gloo's threads would take a busy core from the thread that holds the lock they need, and spin for a millisecond.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # Some sandboxes know only the one policy.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
