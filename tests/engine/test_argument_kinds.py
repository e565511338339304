import pytest

from framework import ConfigError
from tests.jobs import classifying, points


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"precision": "bf16"}, r"precision takes an object, such as framework.optim.BF16\(\)"),
        ({"accumulation": 4}, "FixedAccumulation"),
        ({"trackers": ["csv"]}, "trackers takes an object"),
        ({"data": {"train": points(9).tensors}}, "TensorDataset"),
    ],
)
def test_arguments_of_the_wrong_kind_are_refused_with_an_example(settings, expected):
    with pytest.raises(ConfigError, match=expected):
        classifying(**settings).run()
