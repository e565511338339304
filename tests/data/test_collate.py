"""Examples become batches, with or without padding."""

import pytest
import torch

from framework import Pad, RunError
from framework.data.collate import collate


def test_fields_are_padded_by_kind_and_only_on_request():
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


def test_the_padding_of_a_pairs_targets_is_never_learnt():
    assert [each.tolist() for each in Pad()([([5, 6], [1, 0]), ([7], [1])])] == [[[5, 6], [7, 0]], [[1, 0], [1, -100]]]
    assert Pad()([{"label": [1, 0]}, {"label": [1]}])["label"].tolist() == [[1, 0], [1, -100]]
    series = [([1.0, 2.0], [3.0, 4.0]), ([5.0], [6.0])]
    with pytest.raises(RunError, match="would count their padding"):
        Pad()(series)
    assert Pad(values={1: 0})(series)[1].tolist() == [[3, 4], [6, 0]]
    assert Pad()([([1.0, 2.0], [3.0]), ([5.0], [6.0])])[1].tolist() == [[3], [6]]
