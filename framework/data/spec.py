"""The datasets of a run, and how they are batched."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from framework.core.errors import ConfigError, require, require_callable, require_count


@dataclass
class Data:
    """`batch_size` is global: the examples in one update, over all ranks and microbatches.

    `val` and `test` may be mappings of named datasets. `eval_batch_size` is the examples in one forward
    pass of evaluation, by default as many as in training. `balance` and `group_by_length` take sizes from
    `sizes(dataset, indices)`, or else from the dataset's own `data_sizes(indices)`. `limit` trains on only the
    first so many examples.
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
        require(self.train is not None, "data.train is not set, or its function returned nothing.")
        if self.limit is None:
            return self.train
        if is_stream(self.train, "data.train"):
            return list(itertools.islice(self.train, self.limit))
        return Subset(self.train, range(min(self.limit, len(self.train))))

    def named(self, split: str) -> dict[str, Any]:
        """The datasets of a split, by the prefix of their metrics: `val`, or `val/NAME`."""
        found = getattr(self, split)
        if isinstance(found, Mapping):
            return {f"{split}/{name}": dataset for name, dataset in found.items() if dataset is not None}
        return {} if found is None else {split: found}


def is_stream(dataset: Any, key: str) -> bool:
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
