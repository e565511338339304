"""The steps of a stream, divided exactly once among ranks and workers."""

import copy
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from torchdata.stateful_dataloader import StatefulDataLoader

from framework.core.errors import ConfigError, RunError, require
from framework.core.loss import Microbatch
from framework.core.seeds import derive
from framework.data.batch_split import BatchSplit, StepBatch
from framework.data.indexed import epoch_steps
from framework.data.spec import Data
from framework.data.stream_sharding import OwnShare, Strided, is_hugging_face, is_stateful
from framework.data.workers import loading
from framework.distributed.world import World

T = TypeVar("T")


class StreamSource:
    """A step's `state` is pickled only to freeze it. It is stored in checkpoints as plain data."""

    def __init__(self, stream: Any, data: Data, seed: int, key: str, world: World, in_order: bool = False):
        require(
            not (data.balance or data.group_by_length),
            f"data.balance and data.group_by_length need an indexed dataset, but {key} is a stream.",
        )
        self.stream, self.data, self.seed, self.key, self.world = stream, data, seed, key, world
        unsplit = is_hugging_face(stream) and stream._distributed is None
        self.divides_itself = getattr(stream, "divides_itself", is_hugging_face(stream) and not (in_order and unsplit))
        self.split_by_node = self.divides_itself and unsplit
        self.length = len(stream) if hasattr(stream, "__len__") and not self.divides_itself else None
        self.epoch_steps = None if self.length is None else epoch_steps(self.length, data, key)
        self.fresh = copy.deepcopy(stream.state_dict()) if is_stateful(stream) and not is_hugging_face(stream) else None

    def steps(
        self, division: BatchSplit, epoch: int = 0, cursor: int = 0, state: Any = None, *, once: bool = False
    ) -> Generator[StepBatch, None, None]:
        if self.divides_itself and state and state["layout"] != self._layout(division):
            raise ConfigError(
                f"{self.key} divides itself, so in the middle of an epoch it cannot be divided anew. It was saved "
                f"with {state['layout']}; now there are {self._layout(division)}."
            )
        require(
            not self.divides_itself or self.split_by_node or division.ranks == self.world.size,
            f"{self.key} divides itself by rank, but tensor and pipeline parallel ranks must share their examples.",
        )
        return self._epochs(division, epoch, state, once)

    def _layout(self, division: BatchSplit) -> str:
        return f"{division.ranks} ranks of {max(1, self.data.workers)} workers"

    def _epochs(self, division: BatchSplit, epoch: int, state: Any, once: bool) -> Generator[StepBatch, None, None]:
        while True:
            stream = self.stream
            if self.split_by_node:
                from datasets.distributed import split_dataset_by_node

                stream = split_dataset_by_node(stream, division.rank, division.ranks)
            if self.fresh is not None:
                stream.load_state_dict(copy.deepcopy(self.fresh))
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(epoch)
            read = self._own_share if self.divides_itself else self._strided
            ended = yield from read(stream, division, derive(self.seed, "stream", epoch), state)
            if not ended:
                raise RunError(f"{self.key} yielded {'no full batch' if self.data.drop_last else 'no examples'}.")
            if once:
                return
            epoch, state = epoch + 1, None

    def _together(self, action: Callable[[], T]) -> T:
        """This rank's result. A rank that failed alone would leave the others waiting in the next collective."""
        results: list[T] = []
        self.world.run_on_all_ranks(lambda: results.append(action()))
        return results[0]

    @contextmanager
    def _loading(self, dataset: Any, state: Any = None) -> Iterator[tuple[Any, Iterator[Any]]]:
        with ExitStack() as stack:
            opening = loading(StatefulDataLoader, dataset, self.data.workers, state)
            yield self._together(lambda: stack.enter_context(opening))

    def _strided(self, stream: Any, division: BatchSplit, seed: int, state: Any) -> Generator[StepBatch, None, bool]:
        dataset = Strided(stream, self.data.collate, division, seed, state)
        least = division.batch_size if self.data.drop_last else 1
        with self._loading(dataset) as (_, loaded):
            items = (item for item in loaded if item["size"] >= least or state)
            item = self._together(lambda: next(items, None))
            marks = set(self.world.all_gather_object(item and item["mark"]))
            found = item is not None
            while item or len(marks) > 1:
                if len(marks | {item["mark"]} if item else marks) > 1:
                    raise RunError(
                        f"The copies of {self.key} on different ranks or workers yield different examples, so "
                        "dividing it would lose some. If it takes its own share by rank and worker, give it the "
                        "attribute divides_itself = True. If it has a random generator of its own, seed it."
                    )
                assert item is not None
                following = next(items, None)  # without it, nobody knows whether this step ends the epoch
                if following and following["size"] < least:
                    following = None
                yield StepBatch(
                    [Microbatch(*part) for part in item["parts"]], item["size"], not following, item["state"]
                )
                item = following
        return found

    def _own_share(self, stream: Any, division: BatchSplit, seed: int, state: Any) -> Generator[StepBatch, None, bool]:
        base, extra = divmod(division.batch_size, division.ranks)
        require(base, f"{self.key} divides itself, so data.batch_size must be at least the number of ranks.")
        share = base + (division.rank < extra)
        alone = replace(division, batch_size=share, rank=0, ranks=1, constant=True)
        dataset = OwnShare(stream, self.data.collate, alone, seed)
        with self._loading(dataset, state and state["loader"]) as (loader, loaded):
            items = (item for item in loaded if item["size"] == share or not self.data.drop_last)
            item, following = self._together(lambda: next(items, None)), None

            def look_ahead() -> tuple[int, int, bool]:
                nonlocal following
                following = next(items, None)
                return division.rank, item["size"] if item else 0, bool(following)

            while True:
                after = pickle.dumps({"layout": self._layout(division), "loader": loader.state_dict()})
                shares = set(self.world.run_on_all_ranks(look_ahead))
                if not any(size for _, size, _ in shares):
                    return False
                parts = item["parts"] if item else []
                if not all(size for _, size, _ in shares):
                    lent = next(offer for offer in self.world.all_gather_object(parts[:1]) if offer)[0]
                    parts = parts or [(lent[0], lent[1], True)] * division.microbatches
                last = not any(more for _, _, more in shares)
                yield StepBatch([Microbatch(*part) for part in parts], sum(size for _, size, _ in shares), last, after)
                if last:
                    return True
                item = following
