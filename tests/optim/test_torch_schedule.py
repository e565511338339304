"""torch's schedulers act as they do in a plain loop."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from framework import Loss
from framework.optim import TorchSchedule
from tests.jobs import Tagger, assert_weights, plain_loop, rows, run_in_pieces, sequences, tag, tagging


def rates(directory="run"):
    return [row["lr"] for row in rows(directory, "lr")]


@pytest.mark.parametrize(
    ("scheduler", "length"),
    [
        (partial(lr_scheduler.OneCycleLR, max_lr=0.05), {"total_steps": 10}),
        (lr_scheduler.CosineAnnealingLR, {"T_max": 10}),
        (partial(lr_scheduler.MultiStepLR, milestones=[2, 7]), {}),
        (partial(lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.1, step_size_up=3), {}),
    ],
)
def test_torch_schedulers_act_as_in_a_plain_loop(scheduler, length, monkeypatch):
    examples = sequences(8)
    run_in_pieces(partial(tagging, examples, 4, 10, scheduler=scheduler), 4)
    monkeypatch.setattr(lr_scheduler, "LambdaLR", lambda optimizer, _: scheduler(optimizer, **length))
    model, expected = plain_loop(Tagger, examples, 4, 10)
    assert rates() == [row["lr"] for row in expected]
    assert_weights("run", model, 1e-11)


def test_a_torch_scheduler_is_not_stepped_past_its_end():
    tagging(sequences(4), 2, 8, scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=5)).run()
    assert len(set(rates()[4:])) == 1


def test_a_torch_scheduler_can_step_by_epoch():
    schedule = TorchSchedule(partial(lr_scheduler.ExponentialLR, gamma=0.5), step_on="epoch")
    run_in_pieces(partial(tagging, sequences(4), 2, "3epochs", scheduler=schedule), 2, 3)
    assert rates() == [0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025]


def test_plateau_follows_the_objective_across_a_resume():
    def task(model, batch):
        loss = tag(model, batch)
        return loss if model.training else Loss(torch.tensor(1.0), 1)

    options = {"scheduler": partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=1), "evaluate_every": 1}
    run_in_pieces(partial(tagging, sequences(4), 2, 7, task=task, data={"val": sequences(2)}, **options), 2, 4)
    assert rates() == [0.01, 0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025]
