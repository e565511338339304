"""Parameters are sorted into groups, each with its settings and its optimizer."""

from functools import partial

import pytest
import torch
from torch.optim import AdamW

from framework import ConfigError
from framework.optim import NO_DECAY, Muon
from tests.jobs import Tagger, assert_weights, plain_loop, rows, run_in_pieces, sequences, tagging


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
