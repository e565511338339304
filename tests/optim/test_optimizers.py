"""Optimizers step as they do in a plain loop, by the fused kernels or by their own `step`."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

from framework import ConfigError
from framework.optim import FP32, FP64
from tests.jobs import Tagger, assert_weights, classifying, plain_loop, run_in_pieces, sequences, tagging, weights

OPTIMIZERS = {
    "adamw": partial(AdamW, lr=0.01, weight_decay=0.1),
    "amsgrad": partial(AdamW, lr=0.01, amsgrad=True, betas=(0.8, 0.9)),
    "adam": partial(Adam, lr=0.01, weight_decay=0.1),
    "unfused": partial(Adam, lr=0.01, fused=False),
    "sgd": partial(SGD, lr=0.1, weight_decay=0.1),
    "nesterov": partial(SGD, lr=0.1, momentum=0.9, nesterov=True),
    "dampened": partial(SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "nadam": partial(torch.optim.NAdam, lr=0.01),
    "adafactor": partial(torch.optim.Adafactor, lr=0.01),
}


@pytest.mark.parametrize(("precision", "tolerance"), [(FP64(), 1e-11), (FP32(), 2e-5)], ids=["fp64", "fp32"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_steps_as_torchs_own_also_across_a_resume(name, precision, tolerance):
    examples = sequences(20)
    model, _ = plain_loop(Tagger, examples, 8, 8, OPTIMIZERS[name])
    run_in_pieces(partial(tagging, examples, 8, 8, optimizer=OPTIMIZERS[name], precision=precision), 3)
    assert_weights("run", model.to(precision.input_dtype or torch.float32), tolerance)


@pytest.mark.parametrize("name", ["adamw", "sgd", "nesterov"])
def test_weights_in_bf16_follow_the_plain_loop(name):
    examples = sequences(20)
    model, _ = plain_loop(Tagger, examples, 8, 2, OPTIMIZERS[name])
    tagging(examples, 8, 2, optimizer=OPTIMIZERS[name], precision=FP32(weights="bf16")).run()
    difference = weights()["head.weight"] - model.head.weight
    assert difference.abs().mean() < 1e-3


def test_finished_torch_objects_work_from_python():
    def by_hand(parameters):
        return AdamW(parameters, lr=0.02)

    examples = sequences(8)
    torch.manual_seed(0)
    model = Tagger().double()
    optimizer = by_hand(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    tagging(examples, 4, 6, model=model, optimizer=optimizer, scheduler=scheduler).run()
    expected, _ = plain_loop(Tagger, examples, 4, 6, by_hand, multiplier=lambda step: 0.5 ** (step // 2))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-11)


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(ConfigError, match="LBFGS evaluates the loss several times"):
        classifying(optimizer=torch.optim.LBFGS).run()
