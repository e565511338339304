"""The order of an indexed dataset, and the reading of its examples."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from framework import ConfigError
from framework.data.indexed import permute
from tests.data.batches import indices, steps
from tests.jobs import classifying


@pytest.mark.parametrize("length", [1, 2, 1000, 2**14 + 1, 100_003])
def test_a_shuffle_is_a_permutation_that_mixes(length):
    first, second = (permute(np.arange(length), length, seed) for seed in (1, 2))
    assert sorted(first.tolist()) == list(range(length))
    if length > 2:
        for a, b in [(first, np.arange(length)), (first, second), (first[1:], first[:-1])]:
            assert abs(np.corrcoef(a, b)[0, 1]) < 4 / length**0.5


def test_epochs_end_with_a_short_batch_and_differ():
    assert indices(range(10), 4, shuffle=False) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3]]
    assert indices(range(10), 3, shuffle=False, drop_last=True)[2] == [0, 1, 2, 3]
    first, second = indices(range(40_000), 2, batch_size=40_000)
    assert sorted(first) == sorted(second) == list(range(40_000))
    assert first != second
    assert indices(range(40_000), 1, batch_size=9, start=(1, 16_380)) == [second[16_380:16_389]]


class Noisy:
    """Only some examples draw, so the first batch does not show it."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), np.random.rand() if index > 5 else 0, random.random() if index == 11 else 0]
        return torch.tensor([index, *draws], dtype=torch.float64)


def test_randomness_depends_on_seed_epoch_and_index_alone():
    def table(count, **options):
        return sorted(torch.cat([part for step in steps(Noisy(), count, **options) for part in step]).tolist())

    reference = table(3, shuffle=False)
    assert reference == table(12, batch_size=1) == table(2, batch_size=7, workers=2)
    assert reference != table(3, seed=1)
    assert reference != table(3, start=(1, 0))
    assert len({value for row in reference for value in row[1:] if value}) == 12 + 6 + 1


def test_datasets_are_read_a_batch_at_a_time_where_they_can_be(monkeypatch):
    class Batched:
        def __init__(self):
            self.calls = []

        def __len__(self):
            return 12

        def __getitem__(self, index):
            raise AssertionError

        def __getitems__(self, chosen):
            self.calls.append(len(chosen))
            return chosen

    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    batched = Batched()
    assert indices(batched, 3, shuffle=False)[2] == [8, 9, 10, 11]
    assert batched.calls[-2:] == [4, 4]
    assert indices(Doubled(torch.arange(4)), 1, shuffle=False) == [[0, 2, 4, 6]]
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, index: 1 / 0)
    (((rows,),),) = steps(Subset(TensorDataset(torch.arange(9)), [7, 2, -1]), 1, shuffle=False)
    assert rows.tolist() == [7, 2, 8]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (DataLoader(range(4)), "is a DataLoader"),
        (iter(range(4)), "only once"),
        ([], "is empty"),
        (object(), "has neither"),
    ],
)
def test_what_is_not_a_dataset_is_refused(dataset, message):
    with pytest.raises(ConfigError, match=message):
        classifying(data={"train": dataset}).run()


def test_grouping_by_length_cuts_padding_and_keeps_every_example():
    options = {"batch_size": 8, "sizes": lambda _, chosen: [index % 100 for index in chosen]}
    grouped, plain = (indices(range(403), 51, group_by_length=group, **options) for group in (20, 0))
    assert sorted(index for batch in grouped for index in batch) == list(range(403))
    longest = [[max(index % 100 for index in batch) for batch in batches] for batches in (grouped, plain)]
    assert sum(longest[0]) < 0.65 * sum(longest[1])
    assert longest[0][:20] != sorted(longest[0][:20])
