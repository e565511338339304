import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from framework import ConfigError, Loss, RunError, Schedule, mix
from framework.data import FixedAccumulation
from framework.optim import FP64
from tests.jobs import InterruptAt, assert_weights, classifying, network, rows, run_in_pieces
from tests.processes import on_ranks

COUNT = 23


def example(index):
    return torch.full((4,), index / COUNT) + 0.01 * torch.randn(4), index


def place():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def rank():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Plain(IterableDataset):
    def __iter__(self):
        return map(example, range(COUNT))


class Shuffling(IterableDataset):
    def __iter__(self):
        return map(example, random.sample(range(COUNT), COUNT))


class ByWorker(IterableDataset):
    """As torch's documentation writes it, without saying so."""

    def __iter__(self):
        return map(example, range(place()[0], COUNT, place()[1]))


class ByRank(IterableDataset):
    def __iter__(self):
        return map(example, range(rank()[0], COUNT, rank()[1]))


class Unequal(IterableDataset):
    """Rank 0 of three has nothing, and rank 1 little."""

    divides_itself = True

    def __iter__(self):
        edges = {1: [0, COUNT], 2: [0, 5, COUNT], 3: [0, 0, 5, COUNT]}[rank()[1]]
        return map(example, range(edges[rank()[0]], edges[rank()[0] + 1])[place()[0] :: place()[1]])


class Stateful(IterableDataset):
    def __init__(self):
        self.position = self.read = 0

    def __iter__(self):
        while self.position < COUNT:
            self.position, self.read = self.position + 1, self.read + 1
            yield example(self.position - 1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def mixed():
    return mix(
        {"stream": Stateful(), "list": [(torch.ones(4) * index, index) for index in range(5)]}, {"stream": 2, "list": 1}
    )


def mixed_without_state():
    return mix({"one": Shuffling(), "two": Plain()})


def task(model, batch):
    inputs, index = batch
    total = torch.nn.functional.cross_entropy(model(inputs), index % 3, reduction="sum")
    return Loss(total, len(index))


class Seen:
    def __init__(self):
        self.indices = []

    def on_batch_ready(self, event):
        self.indices += [(event.epoch, each) for each in event.batch[1].tolist()]


def streaming(stream, directory="run", workers=0, **settings):
    data = {"train": stream(), "val": None, "batch_size": 6, "workers": workers}
    return classifying(directory, task=task, data=data, **{"duration": "2epochs", **settings})


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (3, 2)])
def test_every_example_comes_exactly_once(ranks, workers):
    def train():
        seen = {stream.__name__: Seen() for stream in (Plain, Shuffling, ByWorker, Unequal, Stateful)}
        for name, callback in seen.items():
            streaming(globals()[name], name, workers, callbacks=[callback], accumulation=FixedAccumulation(2)).run()
        return {name: callback.indices for name, callback in seen.items()}

    results = on_ranks(ranks, train)
    for name in results[0]:
        found = sorted(each for result in results for each in result[name])
        assert found == [(epoch, index) for epoch in (0, 1) for index in range(COUNT)], name
    first, second = ([index for epoch, index in results[0]["Shuffling"] if epoch == each] for each in (0, 1))
    assert first != second


class OwnGenerator(IterableDataset):
    def __iter__(self):
        return map(example, random.Random().sample(range(COUNT), COUNT))


@pytest.mark.parametrize(("stream", "ranks", "workers"), [(ByRank, 2, 0), (OwnGenerator, 1, 2), (OwnGenerator, 2, 0)])
def test_copies_that_differ_are_an_error_and_not_a_loss(stream, ranks, workers):
    with pytest.raises(RunError, match="divides_itself = True"):
        on_ranks(ranks, streaming(stream, workers=workers).run)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (3, 0)])
@pytest.mark.parametrize("stream", [Shuffling, Stateful, Unequal, mixed, mixed_without_state])
def test_a_stream_resumes_exactly(stream, ranks, workers):
    def train():
        streaming(stream, "straight", workers).run()
        run_in_pieces(partial(streaming, stream, "run", workers), 1, 3, 4, 6)

    on_ranks(ranks, train)
    assert_weights("run", "straight")
    assert rows() == rows("straight")


def test_a_stream_with_state_is_not_replayed():
    streaming(Stateful, duration=4, callbacks=[InterruptAt(3)]).run()
    job = streaming(Stateful, duration=4)
    job.run()
    assert job.data.train.read == COUNT - 18


@pytest.mark.parametrize("stream", [Shuffling, Stateful])
def test_a_strided_stream_goes_on_under_another_layout(stream):
    job = partial(streaming, stream, model=partial(network, 0), precision=FP64())
    job("straight").run()
    on_ranks(2, job("run", 2, callbacks=[InterruptAt(2)]).run)
    on_ranks(3, job("run", 0).run)
    assert_weights("run", "straight", 1e-12)


def test_one_that_divides_itself_can_change_layout_only_between_epochs():
    on_ranks(2, streaming(Unequal, callbacks=[InterruptAt(2)]).run)
    with pytest.raises(ConfigError, match=r"cannot be divided anew\. It was saved with 2 ranks"):
        streaming(Unequal).run()
    on_ranks(2, streaming(Unequal, callbacks=[InterruptAt(6)]).run)
    assert streaming(Unequal).run().step == 10


def test_a_schedule_needs_a_length_that_a_stream_may_give():
    class Counted(Plain):
        def __len__(self):
            return COUNT

    options = {"scheduler": Schedule().then("rest", to=0), "log_every": 1}
    with pytest.raises(ConfigError, match="stream of unknown length"):
        streaming(Plain, **options).run()
    streaming(Counted, **options).run()
    assert [row["lr"] for row in rows()] == pytest.approx([0.01 * (1 - step / 8) for step in range(8)])


def test_an_empty_stream_is_an_error():
    class Empty(IterableDataset):
        def __iter__(self):
            return iter(())

    with pytest.raises(RunError, match="yielded no examples"):
        streaming(Empty).run()
