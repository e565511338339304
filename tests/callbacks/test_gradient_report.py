import json
from pathlib import Path

import pytest
import torch
from torch import nn

from framework import RunError
from framework.callbacks import GradientReport
from framework.parallel import DDP, FSDP
from tests.jobs import classifying
from tests.processes import on_ranks


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.root = nn.Linear(4, 3), nn.Linear(4, 3, bias=False), nn.Parameter(torch.zeros(3))

    def forward(self, inputs):
        return self.used(inputs) + (self.root.sqrt() * 0)


@pytest.mark.parametrize(("ranks", "parallel"), [(1, DDP()), (2, DDP()), (2, FSDP())], ids=["single", "ddp", "fsdp"])
def test_the_gradient_report_names_the_parameters_even_when_the_run_fails(ranks, parallel):
    def train():
        with pytest.raises(RunError, match="not finite"):
            classifying(model=Branches, callbacks=[GradientReport()], max_non_finite=3, parallel=parallel).run()

    on_ranks(ranks, train)
    seen = {"first": 1, "last": 3, "count": 3}
    report = json.loads(Path("run/gradient_report.json").read_text())
    assert report == {"non_finite": {"root": seen}, "missing": {"unused.weight": seen}}
    assert Path("run/run.log").read_text().count("root got a non-finite gradient") == 1
