"""The copy of a stream that one loader worker of one rank reads."""

import copy
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from framework.core.seeds import GENERATORS, derive, random_state, reseed
from framework.data.batch_split import BatchSplit, filler
from framework.data.collate import collate as default_collate

# A microbatch as it travels from a worker: the batch, its size, and whether it is a filler.
Part = tuple[Any, int, bool]


def is_hugging_face(stream: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(stream).__mro__)


def is_stateful(stream: Any) -> bool:
    """Whether the stream's own state is enough to go on exactly. Any other is replayed to its place."""
    if is_hugging_face(stream):  # its state leaves out the examples in a shuffle buffer
        return not _has_shuffle_buffer(stream._ex_iterable)
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def _has_shuffle_buffer(stage: Any) -> bool:
    inner = getattr(stage, "ex_iterables", None) or filter(None, [getattr(stage, "ex_iterable", None)])
    return "BufferShuffled" in type(stage).__name__ or any(map(_has_shuffle_buffer, inner))


class Reader:
    """Reads a stream under a random state of its own, so that what it yields depends on the seed alone."""

    def __init__(self, stream: Any, seed: int, state: dict[str, Any] | None):
        self.stream, self.position, self.stateful = stream, 0, is_stateful(stream)
        reseed(seed)
        if state and self.stateful:
            stream.load_state_dict(copy.deepcopy(state["stream"]))
            self.random, self.position = state["random"], state["position"]
        else:
            self.random = random_state()
        self.examples: Iterator[Any] | None = None
        while state and self.position < state["position"] and self.take(min(1024, state["position"] - self.position)):
            pass

    def take(self, count: int) -> list[Any]:
        for generator, state in zip(GENERATORS, self.random):
            generator.put(state)
        if self.examples is None:
            self.examples = iter(self.stream)
        taken = []
        for _ in range(count):
            try:
                taken.append(next(self.examples))
            except StopIteration:
                self.examples = iter(())
                break
        self.random = random_state()
        self.position += len(taken)
        return taken

    def state(self) -> dict[str, Any]:
        if not self.stateful:
            return {"position": self.position}
        return {"position": self.position, "random": self.random, "stream": self.stream.state_dict()}


class _Copy(IterableDataset[Any]):
    def __init__(
        self, stream: Any, collate: Callable[..., Any] | None, division: BatchSplit, seed: int, state: Any = None
    ):
        self.stream, self.collate, self.division, self.seed, self.start = (stream, collate, division, seed, state)

    def _parts(self, examples: list[Any], position: int) -> list[Part]:
        parts = []
        for number, part in enumerate(self.division.slices(len(examples))):
            chosen = examples[part] if part else copy.deepcopy(examples[filler(self.division)])
            if self.collate:
                reseed(derive(self.seed, position, self.division.rank, number))
            parts.append(((self.collate or default_collate)(chosen), len(chosen), part is None))
        return parts


class Strided(_Copy):
    """Every copy reads the whole stream. Workers take its batches in turn, and ranks their part of each."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker, workers = 0, 1
        if info := get_worker_info():
            worker, workers = info.id, info.num_workers
            # A stream that would divide itself among workers is told that it is alone, and yields everything.
            alone: Any = copy.copy(info)
            for name, value in {"id": 0, "num_workers": 1, "seed": self.seed % 2**32, "dataset": self.stream}.items():
                object.__setattr__(alone, name, value)
            torch_worker._worker_info = alone
        reader, mark = Reader(self.stream, self.seed, self.start), 0
        for number in itertools.count():
            examples = reader.take(self.division.batch_size)
            if not examples:
                return
            if number == 0:
                mark = fingerprint(examples)
            if number % workers == worker:
                state = pickle.dumps(reader.state())
                yield {
                    "parts": self._parts(examples, reader.position),
                    "size": len(examples),
                    "mark": mark,
                    "state": state,
                }


class OwnShare(_Copy):
    """The stream divides itself, so a copy keeps all that it reads."""

    reader: Reader | None = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while examples := self._reader().take(self.division.batch_size):
            yield {"parts": self._parts(examples, self._reader().position), "size": len(examples)}

    def _reader(self) -> Reader:
        self.reader = self.reader or Reader(self.stream, self.seed, self.start)
        return self.reader

    def state_dict(self) -> dict[str, Any]:
        # In a list, because torchdata takes mappings apart to send only their changes.
        return {"reader": [copy.deepcopy(self.reader.state()) if self.reader else self.start]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reader, (self.start,) = None, state["reader"]


def fingerprint(value: Any, crc: int = 0) -> int:
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return fingerprint(value.tolist(), crc) if value.dtype == object else zlib.crc32(value.tobytes(), crc)
    if isinstance(value, str | bytes | int | float | np.generic):
        return zlib.crc32(repr(value).encode(), crc)
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    for item in value:
        crc = fingerprint(item, crc)
    return crc
