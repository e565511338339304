from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from framework import ConfigError
from framework.optim import FP32, FP64, NO_DECAY, Muon
from tests.jobs import Tagger, assert_weights, classifying, plain_loop, rows, run_in_pieces, sequences, tagging, weights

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


def test_a_parameter_gets_the_settings_of_every_group_that_selects_it():
    def reference(parameters):
        embedding, hidden, bias, scale, shift, head, head_bias = parameters
        groups = [{"params": [embedding, hidden]}, {"params": [bias, scale, shift], "weight_decay": 0}]
        groups += [{"params": [head], "lr": 0.1}, {"params": [head_bias], "lr": 0.1, "weight_decay": 0}]
        return AdamW(groups, lr=0.01, weight_decay=0.5)

    examples, groups = sequences(8), {"no_decay": NO_DECAY, "top": {"match": "head", "lr": 0.1}, "gone": None}
    tagging(examples, 4, 5, optimizer=partial(AdamW, lr=0.01, weight_decay=0.5), groups=groups).run()
    assert_weights("run", plain_loop(Tagger, examples, 4, 5, reference)[0], 1e-11)
    assert (rows()[0]["lr"], rows()[0]["lr/no_decay+top"]) == (0.01, 0.1)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"haed.*": {"lr": 1}}, "no parameter matches 'haed.*'"),
        ({"head": {"weight_decy": 0}}, "Did you mean weight_decay"),
        ({"head": {"lr": "high"}}, "head.lr cannot be 'high'"),
        ({"x": {"kinds": ["biass"]}}, "Did you mean bias"),
    ],
)
def test_a_bad_group_is_refused(groups, message):
    with pytest.raises(ConfigError, match=message):
        tagging(sequences(4), 2, 1, groups=groups).run()


@pytest.mark.parametrize("adjust", ["original", "match_rms_adamw"])
def test_muon_agrees_with_torchs_up_to_its_bfloat16(adjust):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 32), (32, 16), (16, 32), (24, 24)]]
    ours, theirs = ([nn.Parameter(each.clone()) for each in start] for _ in range(2))
    optimizers = [kind(each, lr=0.1, adjust_lr_fn=adjust) for kind, each in [(Muon, ours), (torch.optim.Muon, theirs)]]
    for _ in range(3):
        for mine, other in zip(ours, theirs):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, other in zip(start, ours, theirs):
        assert (mine - other).norm() < 0.04 * (other - first).norm()


def test_two_optimizers_share_a_run():
    class Both(torch.optim.Optimizer):
        def __init__(self, parameters):
            rest = list(parameters)
            self.parts = [Muon([rest.pop(1)], lr=0.02), AdamW(rest, lr=0.003)]
            super().__init__([p for part in self.parts for p in part.param_groups[0]["params"]], {"lr": 0.02})

        def step(self):
            for part in self.parts:
                part.step()

    examples = sequences(8)
    rest = {"kinds": ["bias", "norm", "embedding", "head"], "optimizer": partial(AdamW, lr=0.003)}
    run_in_pieces(partial(tagging, examples, 4, 5, optimizer=partial(Muon, lr=0.02), groups={"rest": rest}), 2)
    assert_weights("run", plain_loop(Tagger, examples, 4, 5, Both)[0], 1e-10)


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
