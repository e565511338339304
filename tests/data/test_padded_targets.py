import pytest

from framework import Pad, RunError


def test_the_padding_of_a_pairs_targets_is_never_learnt():
    assert [each.tolist() for each in Pad()([([5, 6], [1, 0]), ([7], [1])])] == [[[5, 6], [7, 0]], [[1, 0], [1, -100]]]
    assert Pad()([{"label": [1, 0]}, {"label": [1]}])["label"].tolist() == [[1, 0], [1, -100]]
    series = [([1.0, 2.0], [3.0, 4.0]), ([5.0], [6.0])]
    with pytest.raises(RunError, match="would count their padding"):
        Pad()(series)
    assert Pad(values={1: 0})(series)[1].tolist() == [[3, 4], [6, 0]]
    assert Pad()([([1.0, 2.0], [3.0]), ([5.0], [6.0])])[1].tolist() == [[3], [6]]
