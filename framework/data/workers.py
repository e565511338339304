"""Loader workers that ignore the signals meant for the run, and never outlive it."""

import gc
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.signal_handling import _remove_worker_pids, _set_worker_pids

from framework.core.errors import RunError
from framework.core.tensors import map_tensors
from framework.distributed.signals import end_with, ending, held_back

_INLINE_BYTES = 2**18


class _Inline:
    """Arrives as a tensor. For a small one, copying costs far less than torch's shared memory."""

    def __init__(self, tensor: Tensor):
        self.array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.array,)


def _pack(tensor: Any) -> Any:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
    return _Inline(tensor) if plain and tensor.nbytes <= _INLINE_BYTES and tensor.dtype != torch.bfloat16 else tensor


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(parent: int, _worker: int) -> None:
    end_with(parent)
    gc.enable()


def _require_alive(workers: list[Any]) -> None:
    for process in workers:
        if process.exitcode:
            raise RunError(f"A data loader worker {ending(process.exitcode)}.") from None


def _watched(iterator: Any) -> Iterator[Any]:
    """torch raises a worker's death from a signal handler, at whatever line is running: in an update, or between
    two collectives. Here it is told of the workers only while their next item is awaited.
    """
    pids = tuple(process.pid for process in iterator._workers)
    while True:
        try:
            _set_worker_pids(id(iterator), pids)
            _require_alive(iterator._workers)
            item = next(iterator)
        except StopIteration:
            return
        except Exception:
            _require_alive(iterator._workers)
            raise
        finally:
            _remove_worker_pids(id(iterator))
        yield item


def _start(loader: Any) -> Any:
    others = multiprocessing.active_children()
    try:
        with held_back():  # workers inherit the mask
            iterator = iter(loader)
        if loader.num_workers:
            _remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
    except BaseException:
        _kill([process for process in multiprocessing.active_children() if process not in others])
        raise
    return iterator


def _kill(workers: list[Any]) -> None:
    """They cannot see the SIGTERM that torch and Python's exit would send."""
    for process in workers:
        process.kill()
        process.join()


@contextmanager
def loading(
    kind: Callable[..., Any], dataset: Any, workers: int, state: Any = None, **options: Any
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """A loader of ready items, and its iterator."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(set_vital|This DataLoader will create|use of fork).*")
        loader = kind(
            dataset,
            batch_size=None,
            num_workers=workers,
            collate_fn=partial(map_tensors, change=_pack) if workers else _unchanged,
            worker_init_fn=partial(_start_worker, os.getpid()),
            multiprocessing_context="fork" if workers else None,
            pin_memory=bool(workers) and torch.cuda.is_initialized(),
            generator=torch.Generator(),
            **options,
        )
        if state is not None:
            loader.load_state_dict(state)
        iterator = _start(loader)
    try:
        yield loader, _watched(iterator) if workers else iterator
    finally:
        if workers:
            iterator._shutdown_workers()
            _kill(iterator._workers)
