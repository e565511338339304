"""Several sources as one dataset."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset

from framework.core.errors import ConfigError, require, require_choice, require_positive
from framework.core.seeds import derive
from framework.data.permutation import permute
from framework.data.spec import is_stream
from framework.data.stream_sharding import is_stateful

_LONGEST_CYCLE = 100_000


def mix(sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> Any:
    """Draw examples from the sources in proportion to `weights`, or without weights in turn.

    A source that runs out starts again. If all are indexed, an epoch has as many examples as they have
    together; otherwise it lasts until every source has been read through.
    """
    sources = {name: source for name, source in sources.items() if source is not None}
    require(sources, "A mixture needs at least one source.")
    weights = weights or dict.fromkeys(sources, 1)
    for name in weights:
        require_choice("The name of a weight", name, sources)
    for name in sources:
        require_positive(f"The weight of {name}", weights.get(name))
    cycle = _cycle([weights[name] for name in sources])
    streams = [is_stream(source, f"The source {name}") for name, source in sources.items()]
    for (name, source), stream in zip(sources.items(), streams):
        require(stream or len(source), f"The source {name} is empty.")
        require(not getattr(source, "divides_itself", False), f"{name} divides itself, so it cannot be mixed.")
    if not any(streams):
        return IndexedMixture(list(sources.values()), cycle)
    members = [source if stream else _Shuffled(source) for source, stream in zip(sources.values(), streams)]
    return (StatefulMixture if all(map(is_stateful, members)) else StreamMixture)(members, cycle)


def _cycle(weights: Sequence[float]) -> np.ndarray:
    """The source of each example in one cycle, spread as evenly as the weights allow."""
    shares = [Fraction(str(weight)) for weight in weights]
    shares = [share / sum(shares) for share in shares]
    length = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_CYCLE)
    counts = [max(1, round(share * length)) for share in shares]
    moments = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(moments, kind="stable")]


class IndexedMixture(ConcatDataset[Any]):
    def __init__(self, sources: list[Any], cycle: np.ndarray):
        super().__init__(sources)
        self.sources, self.cycle, self.starts = sources, cycle, [0, *self.cumulative_sizes]
        if all(hasattr(source, "data_sizes") for source in sources):
            self.data_sizes = self._sizes

    def indices_at(self, positions: np.ndarray, seed: int, shuffle: bool) -> np.ndarray:
        """Positions count on over epochs, so each source is read through before it repeats."""
        turns, places = np.divmod(positions, len(self.cycle))
        indices = np.empty_like(positions)
        for number, source in enumerate(self.sources):
            slots = self.cycle == number
            mine = slots[places]
            drawn = turns[mine] * slots.sum() + (np.cumsum(slots) - 1)[places[mine]]
            passes, within = np.divmod(drawn, len(source))
            for each in np.unique(passes).tolist() if shuffle else ():
                within[passes == each] = permute(within[passes == each], len(source), derive(seed, number, each))
            indices[mine] = self.starts[number] + within
        return indices

    def _sizes(self, indices: list[int]) -> np.ndarray:
        chosen, sizes = np.asarray(indices), np.zeros(len(indices))
        for source, start, stop in zip(self.sources, self.starts, self.starts[1:]):
            if (mine := (start <= chosen) & (chosen < stop)).any():
                sizes[mine] = source.data_sizes((chosen[mine] - start).tolist())
        return sizes


class _Shuffled:
    """An indexed source among streams."""

    def __init__(self, dataset: Any):
        self.dataset = dataset
        self.state: dict[str, Any] = {"seed": None, "taken": 0}

    def __iter__(self) -> Iterator[Any]:
        state, length = self.state, len(self.dataset)
        if state["seed"] is None:
            state["seed"] = int(torch.randint(2**62, ()))
        while state["taken"] < length:
            positions = np.arange(state["taken"], min(state["taken"] + 4096, length))
            for index in permute(positions, length, state["seed"]).tolist():
                state["taken"] += 1
                yield self.dataset[index]

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = dict(state)


class StreamMixture(IterableDataset[Any]):
    def __init__(self, sources: list[Any], cycle: np.ndarray):
        self.sources, self.cycle = sources, cycle.tolist()
        self.fresh = [copy.deepcopy(source.state_dict()) if is_stateful(source) else None for source in sources]
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.drawn, self.passes = epoch, 0, [0] * len(self.sources)
        for number in range(len(self.sources)):
            self._rewind(number)

    def _rewind(self, number: int) -> None:
        source = self.sources[number]
        if self.fresh[number] is not None:
            source.load_state_dict(copy.deepcopy(self.fresh[number]))
        if hasattr(source, "set_epoch"):
            source.set_epoch(self.epoch + 2**20 * self.passes[number])

    def __iter__(self) -> Iterator[Any]:
        readers = [iter(source) for source in self.sources]
        while True:
            number = self.cycle[self.drawn % len(self.cycle)]
            taken = list(itertools.islice(readers[number], 1))
            if not taken:
                self.passes[number] += 1
                if all(self.passes):
                    return
                self._rewind(number)
                readers[number] = iter(self.sources[number])
                if not (taken := list(itertools.islice(readers[number], 1))):
                    raise ConfigError(f"Source {number + 1} of the mixture yields no examples.")
            self.drawn += 1
            yield taken[0]


class StatefulMixture(StreamMixture):
    def state_dict(self) -> dict[str, Any]:
        states = [source.state_dict() for source in self.sources]
        return {"drawn": self.drawn, "passes": list(self.passes), "sources": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.drawn, self.passes = state["drawn"], state["passes"]
        for number, source in enumerate(self.sources):
            self._rewind(number)
            source.load_state_dict(state["sources"][number])
