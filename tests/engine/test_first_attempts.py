"""Ordinary data and ordinary slips, from Python."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework import Classifier, ConfigError, Pad, RunError, Supervised, load_weights
from framework.core.errors import describe
from framework.data.collate import collate
from tests.jobs import classifying, network, points, weights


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


def test_a_functional_loss_does_not_broadcast_either():
    with pytest.raises(RunError, match=r"shape \(2, 1\) and the targets \(2,\)"):
        Supervised(F.mse_loss)(nn.Linear(2, 1), (torch.eye(2), torch.ones(2)))


def test_the_padding_of_a_pair_s_targets_is_never_learnt():
    assert [each.tolist() for each in Pad()([([5, 6], [1, 0]), ([7], [1])])] == [[[5, 6], [7, 0]], [[1, 0], [1, -100]]]
    assert Pad()([{"label": [1, 0]}, {"label": [1]}])["label"].tolist() == [[1, 0], [1, -100]]
    series = [([1.0, 2.0], [3.0, 4.0]), ([5.0], [6.0])]
    with pytest.raises(RunError, match="would count their padding"):
        Pad()(series)
    assert Pad(values={1: 0})(series)[1].tolist() == [[3, 4], [6, 0]]
    assert Pad()([([1.0, 2.0], [3.0]), ([5.0], [6.0])])[1].tolist() == [[3], [6]]


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ((torch.ones(2), 0), "use framework.Supervised"),
        ({"input_ids": [1, 2], "label": 0}, "framework.Pad"),
        ({"input": torch.ones(2), "label": 0.5}, "class numbers"),
        ({"input": torch.ones(2), "stars": "five"}, "the fields are input, stars"),
    ],
)
def test_batches_that_a_classifier_cannot_use(example, expected):
    with pytest.raises(RunError, match=expected):
        Classifier()(nn.Linear(2, 2), collate([example]))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"precision": "bf16"}, r"precision takes an object, such as framework.optim.BF16\(\)"),
        ({"accumulation": 4}, "FixedAccumulation"),
        ({"trackers": ["csv"]}, "trackers takes an object"),
        ({"data": {"train": points(9).tensors}}, "TensorDataset"),
    ],
)
def test_arguments_of_the_wrong_kind(settings, expected):
    with pytest.raises(ConfigError, match=expected):
        classifying(**settings).run()


@pytest.mark.parametrize(
    ("slip", "expected"),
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
def test_common_errors_of_torch_come_with_advice(slip, expected):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
        slip()
    assert expected in describe(caught.value)


def test_the_best_weights_load_into_the_plain_model():
    ascending = partial(torch.optim.SGD, lr=0.1, maximize=True)  # so that the best step is not the last
    outcome = classifying(optimizer=ascending, duration=4, evaluate_every=1).run()
    model, (inputs, targets) = network().eval(), points(9, 1).tensors
    model.load_state_dict(load_weights("run"))
    assert outcome.best["step"] < 4
    assert F.cross_entropy(model(inputs), targets).item() == pytest.approx(outcome.best["value"])
    for last in (load_weights("run", "last"), load_weights("run/checkpoints/step-000004")):
        torch.testing.assert_close(last, weights(), rtol=0, atol=0)


def test_a_prediction_that_is_not_finite_is_null():
    classifying(predict=lambda model, batch: [float("nan")] * len(batch[0])).write_predictions()
    lines = Path("run/predictions/predictions.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"outputs": None}] * 9
