import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from framework import ConfigError, Data, Pad, RunError, mix
from framework.data import FixedAccumulation, MicroBatchAccumulation, Text, Tokens, vocabulary_size
from framework.data.collate import collate
from framework.data.indexed import IndexedSource, permute
from framework.data.loader import split_batch
from tests.jobs import Tagger, assert_weights, classifying, plain_loop, sequences, tagging
from tests.processes import on_ranks


def steps(dataset, count, batch_size=4, seed=0, division=None, start=(0, 0), **options):
    """Each step as its real microbatches."""
    source = IndexedSource(dataset, Data(dataset, batch_size=batch_size, **options), seed, "data.train")
    stream = source.steps(division or split_batch(batch_size, FixedAccumulation(), 0, 1), *start)
    found = [[part.batch for part in next(stream).microbatches if not part.filler] for _ in range(count)]
    stream.close()
    return found


def indices(dataset, count, **options):
    return [torch.cat(parts).tolist() if parts else [] for parts in steps(dataset, count, **options)]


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


@pytest.mark.parametrize("seed", range(60))
def test_any_division_gives_each_example_to_one_rank(seed):
    draw = random.Random(seed)
    length, batch_size, ranks = draw.randint(1, 60), draw.randint(1, 30), draw.randint(1, 5)
    accumulation = draw.choice([FixedAccumulation, MicroBatchAccumulation])(draw.randint(1, 6))
    options = {
        "batch_size": batch_size,
        "balance": seed % 2 == 1,
        "sizes": lambda _, chosen: [i**2 % 17 for i in chosen],
    }
    count, least = -(-length // batch_size), draw.choice([0, 0, 3])
    divisions = [split_batch(batch_size, accumulation, rank, ranks, least) for rank in range(ranks)]
    shares = [steps(range(length), count, division=division, **options) for division in divisions]
    for whole, parts in zip(indices(range(length), count, batch_size=batch_size), zip(*shares)):
        microbatches = [part.tolist() for share in parts for part in share]
        assert sorted(index for part in microbatches for index in part) == sorted(whole)
        assert max(map(len, microbatches)) <= getattr(accumulation, "size", batch_size)
        assert len({len(division.slices(len(whole))) for division in divisions}) == 1


def test_a_short_batch_is_not_cut_into_single_examples():
    for rank in range(3):
        parts = steps(range(29), 2, 24, division=split_batch(24, FixedAccumulation(4), rank, 3))[1]
        assert all(len(part) >= 2 for part in parts)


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


def test_padding():
    examples = [
        {"ids": [1, 2, 3], "labels": torch.tensor([4, 5, 6]), "n": 1, "s": "a"},
        {"ids": [], "labels": torch.tensor([7]), "n": 2, "s": "b"},
    ]
    batch = Pad(value=9, multiple=2, mask="mask")(examples)
    assert {key: value if key == "s" else value.tolist() for key, value in batch.items()} == {
        "ids": [[1, 2, 3, 9], [9, 9, 9, 9]],
        "labels": [[4, 5, 6, -100], [7, -100, -100, -100]],
        "n": [1, 2],
        "s": ["a", "b"],
        "mask": [[True, True, True, False], [False] * 4],
    }
    assert (batch["ids"].dtype, batch["mask"].dtype) == (torch.int64, torch.bool)
    with pytest.raises(RunError, match=r"differ in length in field 'ids'.*framework\.Pad"):
        collate(examples)


class Sized(list):
    def data_sizes(self, chosen):
        return [len(self[index]["tokens"]) for index in chosen]


def test_balancing_evens_out_the_work_and_keeps_the_update():
    sizes = np.random.default_rng(0).lognormal(4, 1, 6400).clip(max=1000)
    loads = {}
    for balance in (False, True):
        options = {"batch_size": 64, "balance": balance, "sizes": lambda _, chosen: sizes[chosen]}
        shares = [
            indices(range(6400), 100, division=split_batch(64, FixedAccumulation(2), rank, 4), **options)
            for rank in range(4)
        ]
        totals = np.array([[sizes[step].sum() for step in share] for share in shares])
        loads[balance] = (totals.max(0) - totals.mean(0)).sum()
    assert loads[True] < 0.2 * loads[False]
    examples = Sized(sequences(41))
    on_ranks(3, tagging(examples, 13, 8, data={"balance": True}, accumulation=FixedAccumulation(2)).run)
    assert_weights("run", plain_loop(Tagger, examples, 13, 8)[0], 1e-10)


def test_grouping_by_length_cuts_padding_and_keeps_every_example():
    options = {"batch_size": 8, "sizes": lambda _, chosen: [index % 100 for index in chosen]}
    grouped, plain = (indices(range(403), 51, group_by_length=group, **options) for group in (20, 0))
    assert sorted(index for batch in grouped for index in batch) == list(range(403))
    longest = [[max(index % 100 for index in batch) for batch in batches] for batches in (grouped, plain)]
    assert sum(longest[0]) < 0.65 * sum(longest[1])
    assert longest[0][:20] != sorted(longest[0][:20])


def test_a_mixture_keeps_its_proportions_and_reads_each_source_through():
    mixture = mix({"small": range(5), "large": range(100, 175)}, {"small": 0.25, "large": 0.75})
    batches = indices(mixture, 25, batch_size=8)
    assert {sum(index < 100 for index in batch) for batch in batches} == {2}
    assert Counter(index for batch in batches for index in batch) == Counter([*range(5)] * 10 + [*range(100, 175)] * 2)
    assert indices(mixture, 3, batch_size=8, start=(1, 16)) == batches[12:15]
    assert indices(mix({"a": range(2), "b": range(10, 14)}), 1, batch_size=6, shuffle=False) == [[0, 10, 1, 11, 0, 12]]


@pytest.mark.parametrize("unit", ["character", "byte"])
def test_text_is_cut_into_windows_however_it_was_saved(tmp_path, unit):
    text = "un été\nà Paris\n" * 3
    (tmp_path / "clean.txt").write_text(text)
    (tmp_path / "parts").mkdir()
    for name, part in {"a.txt": text[:7], "b.txt": text[7:]}.items():
        (tmp_path / "parts" / name).write_bytes(b"\xef\xbb\xbf" + part.replace("\n", "\r\n").encode())
    ids = list(text.encode()) if unit == "byte" else [sorted(set(text)).index(each) for each in text]
    assert vocabulary_size("clean.txt", unit) == (256 if unit == "byte" else len(set(text)))
    for path in ("clean.txt", "parts", "parts/*.txt"):
        windows = list(Text(path, 8, unit=unit))
        labels, tokens = (torch.cat([each[key] for each in windows]).tolist() for key in ("labels", "tokens"))
        assert labels == ids[1:] + [-100] * (len(labels) - len(ids) + 1)
        assert tokens[: len(ids) - 1] == ids[:-1]
    assert Text("clean.txt", 99, "val", unit, 0.2)[0]["tokens"][0] == ids[len(ids) * 4 // 5]
    (tmp_path / "old.txt").write_bytes(text.encode("latin-1"))
    with pytest.raises(ConfigError, match=r"old\.txt is not UTF-8"):
        Text("old.txt")


def test_tokens_are_mapped_and_not_read(tmp_path):
    with open("huge.bin", "wb") as file:
        file.truncate(2**31)
        file.write(np.arange(60_000, 60_010, dtype=np.uint16).tobytes())
    np.save("small.npy", np.arange(60_000, 60_010))
    for make in (partial(Tokens, "huge.bin"), partial(Tokens, "small.npy")):
        assert make(4)[1]["labels"].tolist() == [60_005, 60_006, 60_007, 60_008]
    assert len(Tokens("huge.bin", 1024)) == 2**20
