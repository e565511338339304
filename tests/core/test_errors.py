import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework.core.errors import describe_error


@pytest.mark.parametrize(
    ("misuse", "expected"),
    [
        (lambda: nn.BatchNorm1d(2)(torch.ones(1, 2)), "data.drop_last=true"),
        (lambda: nn.Linear(2, 2)(torch.ones(1, 2).double()), "Return float32"),
        (lambda: nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 2).double()), "Return float32"),
        (lambda: F.cross_entropy(torch.ones(1, 2), torch.tensor([2])), "numbered from 0"),
        (lambda: F.cross_entropy(torch.ones(1, 2), torch.tensor([[1]])), "one int"),
        (lambda: F.cross_entropy(torch.ones(1, 3, 2), torch.zeros(1, 3).long()), "along dimension 1"),
        (lambda: [x.backward() for x in [torch.ones((), requires_grad=True).exp()] * 2], "does not call backward"),
    ],
)
def test_common_errors_of_torch_come_with_advice(misuse, expected):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
        misuse()
    assert expected in describe_error(caught.value)
