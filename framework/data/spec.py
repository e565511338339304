"""The datasets of a run, and how they are batched."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from framework.compat.loaders import has_shuffle_buffer
from framework.core.errors import ConfigError, require, require_callable, require_count


@dataclass
class Data:
    """A run's datasets, and how they are batched. Give datasets, not DataLoaders.

    A dataset is either indexed, with `__len__` and `__getitem__`, or a stream, whose `__iter__` starts afresh.

    Args:
        train: The dataset to train on.
        val: The dataset to validate on, or a mapping of named ones.
        test: The dataset to score after training, or a mapping of named ones.
        predict: The dataset to write predictions for, or a mapping of named ones.
        collate: A function from a list of examples to a batch, such as `Pad()`. By default, fields are stacked.
        batch_size: The examples in one update, over all ranks and microbatches.
        eval_batch_size: The examples in one forward pass of evaluation. By default, as many as in training.
        shuffle: Whether each epoch of an indexed dataset has a new order. A stream keeps its own order.
        drop_last: Whether to leave out an epoch's last batch if it is short. Evaluation never drops any.
        workers: The number of loader processes on each rank.
        balance: Whether to split each batch so that ranks and microbatches get even total sizes.
        group_by_length: If above 0, the examples of this many batches are sorted by size, so that less is padded.
        limit: Train on only this many of the first examples.
        sizes: A function of `(dataset, indices)` that gives each example's size, for `balance` and `group_by_length`.
            By default, the dataset's own method `data_sizes(indices)`.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    batch_size: int = 32
    eval_batch_size: int | None = None
    shuffle: bool = True
    drop_last: bool = False
    workers: int = 0
    balance: bool = False
    group_by_length: int = 0
    limit: int | None = None
    sizes: Callable[[Any, list[int]], Sequence[float]] | None = None

    def __post_init__(self) -> None:
        require_count("data.batch_size", self.batch_size)
        require_count("data.workers", self.workers, 0)
        require_count("data.group_by_length", self.group_by_length, 0)
        for key, function in {"collate": self.collate, "sizes": self.sizes}.items():
            if function is not None:
                require_callable(f"data.{key}", function)
        for key, count in {"eval_batch_size": self.eval_batch_size, "limit": self.limit}.items():
            if count is not None:
                require_count(f"data.{key}", count)

    def training_set(self) -> Any:
        """Return `train`, cut to `limit` examples."""
        require(self.train is not None, "data.train is not set, or its function returned nothing.")
        if self.limit is None:
            return self.train
        if is_stream(self.train, "data.train"):
            return list(itertools.islice(self.train, self.limit))
        return Subset(self.train, range(min(self.limit, len(self.train))))

    def named(self, split: str) -> dict[str, Any]:
        """Return the datasets of a split by the prefix of their metrics, such as `val` or `val/NAME`."""
        found = getattr(self, split)
        if isinstance(found, Mapping):
            return {f"{split}/{name}": dataset for name, dataset in found.items() if dataset is not None}
        return {} if found is None else {split: found}


def is_stream(dataset: Any, key: str) -> bool:
    """Return whether a dataset is a stream rather than indexed. If it is neither, refuse the setting `key`."""
    if isinstance(dataset, DataLoader):
        raise ConfigError(f"{key} is a DataLoader. Give its dataset; the framework batches and divides it.")
    if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
        raise ConfigError(f"{key} can be read only once. Give an object whose __iter__ starts afresh.")
    if isinstance(dataset, str | Mapping):
        hint = "For none, write null." if dataset == "None" else "Is a _target_ missing?"
        raise ConfigError(f"{key} must be a dataset, not {type(dataset).__name__}. {hint}")
    if isinstance(dataset, tuple) and len(dataset) <= 3 and all(getattr(part, "ndim", 0) for part in dataset):
        raise ConfigError(f"{key} is a tuple of arrays. To pair their rows, give torch.utils.data.TensorDataset(x, y).")
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if indexed and not isinstance(dataset, IterableDataset):
        return False
    require(
        hasattr(dataset, "__iter__"),
        f"{key} must have __len__ and __getitem__, or __iter__. {type(dataset).__name__} has neither.",
    )
    return True


def is_hugging_face(stream: object) -> bool:
    """Return whether a stream comes from the `datasets` library, without importing that."""
    return any(cls.__module__.startswith("datasets.") for cls in type(stream).__mro__)


def is_stateful(stream: object) -> bool:
    """Return whether a stream's own state is enough to resume it exactly. Any other is replayed up to its position."""
    if is_hugging_face(stream):
        return not has_shuffle_buffer(stream)  # Its state leaves out the examples in the buffer.
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
