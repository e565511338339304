"""Muon agrees with torch's own."""

import pytest
import torch
from torch import nn

from framework.optim import Muon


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
