"""The steps of a stream, divided exactly once among ranks and workers."""

import copy
import pickle
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader

from framework.core.errors import ConfigError, RunError, require
from framework.core.loss import Microbatch
from framework.core.seeds import derive
from framework.data.copies import OwnShare, Strided, is_hugging_face, is_stateful
from framework.data.division import Division, Step
from framework.data.indexed import epoch_steps
from framework.data.spec import Data
from framework.data.workers import loading
from framework.distributed.world import World


class Stream:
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
        self, division: Division, epoch: int = 0, cursor: int = 0, state: Any = None, *, once: bool = False
    ) -> Generator[Step, None, None]:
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

    def _layout(self, division: Division) -> str:
        return f"{division.ranks} ranks of {max(1, self.data.workers)} workers"

    def _epochs(self, division: Division, epoch: int, state: Any, once: bool) -> Generator[Step, None, None]:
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

    def _strided(self, stream: Any, division: Division, seed: int, state: Any) -> Generator[Step, None, bool]:
        dataset = Strided(stream, self.data.collate, division, seed, state)
        least = division.batch_size if self.data.drop_last else 1
        with loading(StatefulDataLoader, dataset, self.data.workers) as (_, loaded):
            items = (item for item in loaded if item["size"] >= least or state)
            item = next(items, None)
            marks = set(self.world.gather(item and item["mark"]))
            found = item is not None
            while item or len(marks) > 1:
                if len(marks | {item["mark"]} if item else marks) > 1:
                    raise RunError(
                        f"The copies of {self.key} on different ranks or workers yield different examples, so "
                        "dividing it would lose some. If it takes its own share by rank and worker, give it the "
                        "attribute divides_itself = True. If it has a random generator of its own, seed it."
                    )
                assert item is not None
                following, failure = _peek(items)
                if following and following["size"] < least:
                    following = None
                last = following is None and failure is None
                yield Step([Microbatch(*part) for part in item["parts"]], item["size"], last, item["state"])
                if failure:
                    raise failure
                item = following
        return found

    def _own_share(self, stream: Any, division: Division, seed: int, state: Any) -> Generator[Step, None, bool]:
        base, extra = divmod(division.batch_size, division.ranks)
        require(base, f"{self.key} divides itself, so data.batch_size must be at least the number of ranks.")
        share = base + (division.rank < extra)
        alone = replace(division, batch_size=share, rank=0, ranks=1, constant=True)
        dataset = OwnShare(stream, self.data.collate, alone, seed)
        workers = self.data.workers
        with loading(StatefulDataLoader, dataset, workers, state and state["loader"]) as (loader, loaded):
            items = (item for item in loaded if item["size"] == share or not self.data.drop_last)
            item, failure = _peek(items)
            while True:
                after = pickle.dumps({"layout": self._layout(division), "loader": loader.state_dict()})
                following, later = _peek(items) if item else (None, None)
                mine = (division.rank, item["size"] if item else 0, bool(following or later))
                shares = set(self.world.each(lambda mine=mine, failure=failure: _unless(failure, mine)))  # type: ignore[misc]
                if not any(size for _, size, _ in shares):
                    return False
                parts = item["parts"] if item else []
                if not all(size for _, size, _ in shares):
                    lent = next(offer for offer in self.world.gather(parts[:1]) if offer)[0]
                    parts = parts or [(lent[0], lent[1], True)] * division.microbatches
                last = not any(more for _, _, more in shares)
                yield Step([Microbatch(*part) for part in parts], sum(size for _, size, _ in shares), last, after)
                if last:
                    return True
                item, failure = following, later


def _peek(items: Iterator[dict[str, Any]]) -> tuple[dict[str, Any] | None, Exception | None]:
    """Read ahead to learn whether the epoch ends. A failure belongs to the later step, so it is held back."""
    try:
        return next(items, None), None
    except Exception as error:
        return None, error


def _unless(failure: Exception | None, value: Any) -> Any:
    if failure:
        raise failure
    return value
