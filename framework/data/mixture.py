"""Several sources as one dataset."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset

from framework.core.errors import ConfigError, require, require_choice, require_positive
from framework.core.seeds import derive_seed
from framework.data.indexed import permute
from framework.data.spec import is_stateful, is_stream

_LONGEST_CYCLE = 100_000
_SHUFFLED_AT_ONCE = 4096  # positions
_EPOCHS_PER_PASS = 2**20  # A source that starts again is told an epoch that no other pass over it gets.
_EXHAUSTED = object()


def mix(sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> Any:
    """Return a dataset that draws its examples from several sources. A source that runs out starts again.

    If all sources are indexed, an epoch has as many examples as they have together. Otherwise it lasts until every
    source has been read through.

    Args:
        sources: Indexed datasets or streams, by name. One that is None is left out.
        weights: Each source's relative share of the examples, by name. By default the sources take turns.
    """
    sources = {name: source for name, source in sources.items() if source is not None}
    require(sources, "A mixture needs at least one source.")
    weights = weights or dict.fromkeys(sources, 1)
    for name in weights:
        require_choice("The name of a weight", name, sources)
    for name in sources:
        require_positive(f"The weight of {name}", weights.get(name))
    streams = {name for name, source in sources.items() if is_stream(source, f"The source {name}")}
    for name, source in sources.items():
        require(name in streams or len(source), f"The source {name} is empty.")
        require(not getattr(source, "divides_itself", False), f"{name} divides itself, so it cannot be mixed.")
    cycle = _cycle([weights[name] for name in sources])
    if not streams:
        return IndexedMixture(list(sources.values()), cycle)
    members = [source if name in streams else _ShuffledStream(source) for name, source in sources.items()]
    return StatefulMixture(members, cycle) if all(map(is_stateful, members)) else StreamMixture(members, cycle)


def _cycle(weights: Sequence[float]) -> np.ndarray:
    """Return the source of each example in a pattern that repeats, spread as evenly as the weights allow."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    length = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_CYCLE)
    counts = [max(1, round(share * length)) for share in shares]
    ideal_places = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(ideal_places, kind="stable")]


class IndexedMixture(ConcatDataset[Any]):
    """Indexed sources end to end, with an order of their own that follows the cycle."""

    def __init__(self, sources: list[Any], cycle: np.ndarray):
        super().__init__(sources)
        self.sources = sources
        self._cycle = cycle
        self._starts = [0, *self.cumulative_sizes]
        if all(hasattr(source, "data_sizes") for source in sources):
            self.data_sizes = self._data_sizes

    def indices_at(self, positions: np.ndarray, seed: int, shuffle: bool) -> np.ndarray:
        """Return the indices at positions that count on over epochs, so that each source is read before it repeats."""
        cycles, places = np.divmod(positions, len(self._cycle))
        indices = np.empty_like(positions)
        for number, source in enumerate(self.sources):
            turns = self._cycle == number
            mine = turns[places]
            drawn_before = cycles[mine] * turns.sum() + (np.cumsum(turns) - 1)[places[mine]]
            passes, within = np.divmod(drawn_before, len(source))
            if shuffle:
                for each in np.unique(passes).tolist():
                    in_pass = passes == each
                    within[in_pass] = permute(within[in_pass], len(source), derive_seed(seed, number, each))
            indices[mine] = self._starts[number] + within
        return indices

    def _data_sizes(self, indices: list[int]) -> np.ndarray:
        chosen = np.asarray(indices)
        sizes = np.zeros(len(indices))
        for source, start, stop in zip(self.sources, self._starts, self._starts[1:]):
            mine = (start <= chosen) & (chosen < stop)
            if mine.any():
                sizes[mine] = source.data_sizes((chosen[mine] - start).tolist())
        return sizes


class _ShuffledStream:
    """An indexed source as a stream in a random order, so that it can be mixed with streams."""

    def __init__(self, dataset: Any):
        self._dataset = dataset
        self._state: dict[str, Any] = {"seed": None, "taken": 0}

    def __iter__(self) -> Iterator[Any]:
        state = self._state
        length = len(self._dataset)
        if state["seed"] is None:
            state["seed"] = int(torch.randint(2**62, ()))
        while state["taken"] < length:
            positions = np.arange(state["taken"], min(state["taken"] + _SHUFFLED_AT_ONCE, length))
            for index in permute(positions, length, state["seed"]).tolist():
                state["taken"] += 1
                yield self._dataset[index]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)


class StreamMixture(IterableDataset[Any]):
    """Streams that take turns as the cycle says, until each has been read through at least once."""

    def __init__(self, sources: list[Any], cycle: np.ndarray):
        self.sources = sources
        self._cycle = cycle.tolist()
        self._initial_states = [copy.deepcopy(each.state_dict()) if is_stateful(each) else None for each in sources]
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Put every source back at its start, for this epoch."""
        self._epoch = epoch
        self._drawn = 0
        self._passes = [0] * len(self.sources)  # how often each source has run out
        for number in range(len(self.sources)):
            self._rewind(number)

    def _rewind(self, number: int) -> None:
        source = self.sources[number]
        if self._initial_states[number] is not None:
            source.load_state_dict(copy.deepcopy(self._initial_states[number]))
        if hasattr(source, "set_epoch"):
            source.set_epoch(self._epoch + _EPOCHS_PER_PASS * self._passes[number])

    def __iter__(self) -> Iterator[Any]:
        iterators = [iter(source) for source in self.sources]
        while True:
            number = self._cycle[self._drawn % len(self._cycle)]
            example = next(iterators[number], _EXHAUSTED)
            if example is _EXHAUSTED:
                self._passes[number] += 1
                if all(self._passes):
                    return
                self._rewind(number)
                iterators[number] = iter(self.sources[number])
                example = next(iterators[number], _EXHAUSTED)
                if example is _EXHAUSTED:
                    raise ConfigError(f"Source {number + 1} of the mixture yields no examples.")
            self._drawn += 1
            yield example


class StatefulMixture(StreamMixture):
    """A mixture whose sources all have a state, so that it resumes without being replayed."""

    def state_dict(self) -> dict[str, Any]:
        states = [source.state_dict() for source in self.sources]
        return {"drawn": self._drawn, "passes": list(self._passes), "sources": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
        self._passes = state["passes"]
        for number, source in enumerate(self.sources):
            self._rewind(number)
            source.load_state_dict(state["sources"][number])
