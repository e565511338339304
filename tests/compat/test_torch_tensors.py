import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework.compat import torch_tensors
from tests.processes import on_ranks


def test_a_compiled_module_puts_the_prefix_before_its_names():
    compiled = torch.compile(nn.Linear(2, 2, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{torch_tensors.COMPILED_PREFIX}weight"]


def test_extra_state_is_stored_under_the_suffix():
    class Counting(nn.Module):
        def get_extra_state(self):
            return 3

    assert nn.Sequential(Counting()).state_dict() == {f"0.{torch_tensors.EXTRA_STATE_SUFFIX}": 3}


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize(("class_weights", "expected"), [(None, 3), (torch.tensor([0.5, 2.0]), 4.5)])
def test_a_summed_class_loss_has_saved_the_weight_of_its_targets(loss, class_weights, expected):
    scores = torch.zeros(4, 2, requires_grad=True)
    node = loss(scores, torch.tensor([0, 1, -100, 1]), class_weights, reduction="sum").grad_fn
    assert type(node).__name__ == torch_tensors.NLL_LOSS_NODE
    assert torch_tensors.saved_total_weight(node) == expected


def test_tensors_are_flattened_in_order_and_copied_back_in_place():
    matrix = torch.arange(6.0).view(2, 3).T
    scalar = torch.tensor(9.0)
    flat = torch_tensors.flatten_dense_tensors([matrix, scalar])
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 9]
    torch_tensors.foreach_copy_([matrix, scalar], torch_tensors.unflatten_dense_tensors(-flat, [matrix, scalar]))
    assert (matrix.tolist(), scalar.item()) == ([[0, -3], [-1, -4], [-2, -5]], -9)


def test_a_plain_tensor_is_its_own_shard():
    tensor = torch.ones(2)
    assert not torch_tensors.is_dtensor(tensor)
    assert torch_tensors.local_tensor(tensor) is tensor


def test_a_shard_knows_its_offsets_and_can_be_changed_in_place():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def change_shard():
        sharded = nn.Parameter(distribute_tensor(torch.arange(3.0)[None], init_device_mesh("cpu", (2,)), [Shard(1)]))
        torch_tensors.local_tensor(sharded).add_(10)
        return torch_tensors.is_dtensor(sharded), torch_tensors.shard_offsets(sharded), sharded.full_tensor().tolist()

    assert on_ranks(2, change_shard) == [(True, (0, 0), [[10, 11, 12]]), (True, (0, 2), [[10, 11, 12]])]
