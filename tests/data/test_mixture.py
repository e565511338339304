"""Several sources are drawn from as one dataset."""

from collections import Counter

from framework import mix
from tests.data.batches import indices


def test_a_mixture_keeps_its_proportions_and_reads_each_source_through():
    mixture = mix({"small": range(5), "large": range(100, 175)}, {"small": 0.25, "large": 0.75})
    batches = indices(mixture, 25, batch_size=8)
    assert {sum(index < 100 for index in batch) for batch in batches} == {2}
    assert Counter(index for batch in batches for index in batch) == Counter([*range(5)] * 10 + [*range(100, 175)] * 2)
    assert indices(mixture, 3, batch_size=8, start=(1, 16)) == batches[12:15]
    assert indices(mix({"a": range(2), "b": range(10, 14)}), 1, batch_size=6, shuffle=False) == [[0, 10, 1, 11, 0, 12]]
