"""A `_target_` node may be written in the way that comes to mind."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework.config.instantiate import instantiate
from tests.config.helpers import job

pytestmark = pytest.mark.usefixtures("small")


def test_functions_need_no_partial_and_class_weights_are_a_list_and_a_generator_is_a_dataset():
    runner = instantiate(job())
    data, model = runner.data(), nn.Linear(4, 3)
    inputs, targets = batch = data.collate(list(data.train))
    loss = runner.task(model, batch)
    expected = F.cross_entropy(model(inputs), targets, torch.tensor([1.0, 2, 3]))
    torch.testing.assert_close(loss.total / loss.weight, expected)
    assert loss.metrics["accuracy"].weight == 6
    assert len(list(data.train)) == 6  # a second pass


def test_a_whole_float_is_taken_for_an_int_where_the_type_asks_for_one():
    runner = instantiate(job("max_non_finite=1e3", "export.shard_gb=1e1", "data.batch_size=1e1"))
    values = [runner.max_non_finite, runner.export_shard_gb, runner.data().batch_size]
    assert [repr(value) for value in values] == ["1000", "10.0", "10"]


def test_objects_draw_their_random_numbers_in_a_fixed_order():
    Path("experiments/small/drawing.py").write_text(
        "import torch\nclass Draw:\n"
        "    def __init__(self): self.number = torch.rand(())\n"
        "    def __call__(self, *arguments): ...\n"
    )
    keys = ["clipping", "predict", "step", "task", "callbacks.own"]
    runner = instantiate(job("seed=3", *(f"{key}._target_=experiments.small.drawing.Draw" for key in reversed(keys))))
    made = [runner.clipping, runner.predict, runner.step, runner.task, runner.callbacks["own"]]
    torch.manual_seed(3)
    assert [each.number for each in made] == [torch.rand(()) for _ in keys]
