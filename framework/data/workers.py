"""Loader workers that ignore the signals meant for the run, and never outlive it."""

import gc
import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from framework.compat.loaders import shut_down_workers, unwatch_workers, watch_workers, worker_processes
from framework.core.errors import RunError
from framework.core.tensors import map_tensors
from framework.distributed.signals import describe_exit, end_with, held_back

_LARGEST_COPIED = 2**18  # bytes; a larger tensor comes from a worker through shared memory


@contextmanager
def open_loader(
    loader_class: type[DataLoader[Any]], dataset: Any, workers: int, state: Any = None, **options: Any
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Yield a loader over a dataset whose items are finished batches, and its iterator. The workers end on exit.

    `state` is what a StatefulDataLoader resumes from, and `options` go to the loader.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(set_vital|This DataLoader will create|use of fork).*")
        loader: Any = loader_class(
            dataset,
            batch_size=None,
            num_workers=workers,
            collate_fn=partial(map_tensors, change=_prepare_to_send) if workers else lambda item: item,
            worker_init_fn=partial(_init_worker, os.getpid()),
            multiprocessing_context="fork" if workers else None,
            pin_memory=bool(workers) and torch.cuda.is_initialized(),
            generator=torch.Generator(),  # Without one, making the iterator would draw from the global generator.
            **options,
        )
        if state is not None:
            loader.load_state_dict(state)
        iterator = _start(loader)
    try:
        yield loader, _watched(iterator) if workers else iterator
    finally:
        if workers:
            shut_down_workers(iterator)
            _kill(worker_processes(iterator))


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    earlier_children = multiprocessing.active_children()
    try:
        with held_back():  # The workers inherit the blocked signals.
            iterator = iter(loader)
        if loader.num_workers:
            unwatch_workers(iterator)
    except BaseException:
        _kill(process for process in multiprocessing.active_children() if process not in earlier_children)
        raise
    return iterator


def _init_worker(parent_pid: int, _worker_id: int) -> None:
    end_with(parent_pid)
    gc.enable()  # The parent may have turned the collector off for training.


def _watched(iterator: Iterator[Any]) -> Iterator[Any]:
    """Yield the iterator's items, and raise for a dead worker only while the next item is awaited.

    torch raises from a signal handler, at whatever line is running: in an update, or between two collectives.
    """
    workers = worker_processes(iterator)
    while True:
        try:
            watch_workers(iterator)
            _require_alive(workers)
            item = next(iterator)
        except StopIteration:
            return
        except Exception:
            _require_alive(workers)
            raise
        finally:
            unwatch_workers(iterator)
        yield item


def _require_alive(workers: list[BaseProcess]) -> None:
    for process in workers:
        if process.exitcode:
            raise RunError(f"A data loader worker {describe_exit(process.exitcode)}.") from None


def _kill(workers: Iterable[BaseProcess]) -> None:
    """End workers with SIGKILL, because they block the SIGTERM that torch and Python's exit would send."""
    for process in workers:
        process.kill()
        process.join()


class _CopiedTensor:
    """Pickles as an array and arrives as a tensor. For a small tensor, that costs far less than shared memory."""

    def __init__(self, tensor: Tensor):
        self.array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.array,)


def _prepare_to_send(value: Any) -> Any:
    plain = type(value) is Tensor and value.layout == torch.strided and not value.requires_grad
    if plain and value.nbytes <= _LARGEST_COPIED and value.dtype != torch.bfloat16:  # numpy has no bfloat16.
        return _CopiedTensor(value)
    return value
