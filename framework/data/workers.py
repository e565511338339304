"""Loader workers that ignore the signals meant for the run, and never outlive it."""

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from framework.core.trees import map_tensors
from framework.distributed.signals import end_with, held_back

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
        with held_back():  # workers inherit the mask
            iterator = iter(loader)
    try:
        yield loader, iterator
    finally:
        if workers:
            iterator._shutdown_workers()
            for process in iterator._workers:  # one that is stuck cannot see torch's SIGTERM
                process.kill()
                process.join()
