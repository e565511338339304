"""What compat reads from torch's modules agrees with what they show in public."""

import pytest
import torch
from torch import nn

from framework.compat import torch_modules
from tests.processes import on_ranks


def test_every_kind_of_dropout_is_recognised():
    layers = [nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.Identity()]
    assert list(map(torch_modules.is_dropout, layers)) == [True, True, True, False]


def test_a_module_of_torchs_own_is_compiled_in_place_and_both_ways_of_compiling_are_recognised():
    def main():
        graphs = []
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        assert not torch_modules.is_compiled(model)
        assert torch_modules.is_compiled(torch.compile(model, backend="eager"))
        torch_modules.compile_in_place(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
        model(torch.zeros(2))
        assert torch_modules.is_compiled(model) and len(graphs) == 1

    on_ranks(1, main)


def test_buffer_slots_cover_the_state_dict_and_follow_assignments():
    norm = nn.BatchNorm1d(2, affine=False)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    slots = torch_modules.persistent_buffer_slots(norm)
    norm.running_mean = torch.ones(2)
    torch.testing.assert_close({name: table[name] for table, name in slots}, dict(norm.state_dict()))


@pytest.mark.parametrize("register", [torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook])
def test_gradient_hooks_are_seen(register):
    parameter = nn.Parameter(torch.zeros(1))
    assert not torch_modules.has_gradient_hooks(parameter)
    register(parameter, print)
    assert torch_modules.has_gradient_hooks(parameter)
