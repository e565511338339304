import random

import numpy as np
import pytest
import torch

from framework.core.seeds import deterministic_kernels, preserved_random_state, seed_everything

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def draw(device):
    return torch.rand(1).item(), torch.rand(1, device=device).item(), np.random.normal(), random.random()


@pytest.mark.parametrize("device", DEVICES)
def test_the_random_state_is_put_back_even_after_a_failure(device):
    seed_everything(1)
    expected = [draw(device), draw(device)]
    seed_everything(1)
    first = draw(device)
    with pytest.raises(KeyError), preserved_random_state(torch.device(device)):
        seed_everything(2)
        draw(device)
        raise KeyError
    assert [first, draw(device)] == expected


def test_deterministic_kernels_only_warn_fill_no_memory_and_are_turned_off_again():
    def switches():
        return torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory

    assert switches() == (0, True)
    with deterministic_kernels(torch.device("cpu")):
        assert switches() == (1, False)
    assert switches() == (0, True)
