"""What torch's and torchdata's loaders keep private about their workers, and Hugging Face about its streams."""

import copy
from operator import attrgetter, methodcaller
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils import signal_handling, worker

# Returns the worker processes behind a loader's iterator.
worker_processes = attrgetter("_workers")

# Asks an iterator's workers to end. The public way is to drop it, but a traceback or a cycle may still hold it.
shut_down_workers = methodcaller("_shutdown_workers")


def watch_workers(iterator: Any) -> None:
    """Have torch's SIGCHLD handler raise when one of the iterator's workers dies, as it does by default."""
    signal_handling._set_worker_pids(id(iterator), tuple(process.pid for process in iterator._workers))


def unwatch_workers(iterator: Any) -> None:
    """Keep torch's SIGCHLD handler from raising for the iterator's workers. A loader has no option for that."""
    signal_handling._remove_worker_pids(id(iterator))
    iterator._worker_pids_set = False  # Otherwise the iterator would remove them again as it shuts down, and fail.


def pose_as_only_worker(dataset: object, seed: int) -> None:
    """Make `get_worker_info()` in this worker process describe worker 0 of 1. torch keeps that answer read-only."""
    info = copy.copy(get_worker_info())
    for name, value in {"id": 0, "num_workers": 1, "seed": seed, "dataset": dataset}.items():
        object.__setattr__(info, name, value)
    worker._worker_info = info


def is_split_by_node(stream: Any) -> bool:
    """Return whether `split_dataset_by_node` made this Hugging Face stream. No public attribute shows it."""
    return stream._distributed is not None


def has_shuffle_buffer(stream: Any) -> bool:
    """Return whether a Hugging Face stream shuffles through a buffer. No public attribute shows it."""
    return _shuffles(stream._ex_iterable)


def _shuffles(iterable: Any) -> bool:
    if "BufferShuffled" in type(iterable).__name__:
        return True
    sources = getattr(iterable, "ex_iterables", None) or [getattr(iterable, "ex_iterable", None)]
    return any(_shuffles(source) for source in sources if source is not None)
