import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework import Classifier, RunError, Supervised
from framework.data.collate import collate


@pytest.mark.parametrize(
    ("criterion", "targets"),
    [(nn.HuberLoss(), [0.5, 2.0]), (F.mse_loss, [1, 3]), (nn.BCEWithLogitsLoss(), [0, 1])],
)
def test_targets_may_be_python_numbers(criterion, targets):
    model = nn.Sequential(nn.Linear(2, 1), nn.Flatten(0))
    batch = collate(list(zip(torch.eye(2), targets)))
    loss = Supervised(criterion)(model, batch)
    loss.total.backward()
    torch.testing.assert_close(loss.total / loss.weight, criterion(model(batch[0]), torch.tensor(targets).float()))


def test_a_functional_loss_does_not_broadcast():
    with pytest.raises(RunError, match=r"shape \(2, 1\) and the targets \(2,\)"):
        Supervised(F.mse_loss)(nn.Linear(2, 1), (torch.eye(2), torch.ones(2)))


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ((torch.ones(2), 0), "use framework.Supervised"),
        ({"input_ids": [1, 2], "label": 0}, "framework.Pad"),
        ({"input": torch.ones(2), "label": 0.5}, "class numbers"),
        ({"input": torch.ones(2), "stars": "five"}, "the fields are input, stars"),
    ],
)
def test_batches_that_a_classifier_cannot_use_are_refused(example, expected):
    with pytest.raises(RunError, match=expected):
        Classifier()(nn.Linear(2, 2), collate([example]))
