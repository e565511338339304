"""torch's private tools for watching and simulating operations behave as sharding and pipelines need."""

import torch
import torch.nn.functional as F

from framework.compat import torch_tracing


def test_a_dispatch_mode_sees_which_operations_write_to_an_argument():
    seen = []

    class Watching(torch_tracing.EagerDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(torch_tracing.mutates_arguments(func))
            return func(*args, **(kwargs or {}))

    tensor = torch.zeros(1)
    with Watching():
        tensor.neg().neg_()
    assert seen == [False, True]


def test_views_are_told_from_copies():
    tensor = torch.zeros(2)
    assert torch_tracing.is_view(tensor[:1]) and not torch_tracing.is_view(tensor[:1].clone())


def test_fake_tensors_need_no_memory_and_follow_autocast():
    with torch_tracing.FakeTensorMode(), torch.autocast("cpu", torch.bfloat16):
        outputs = F.linear(torch.empty(2**40, 3), torch.empty(5, 3))
    assert (outputs.shape, outputs.dtype) == ((2**40, 5), torch.bfloat16)


def test_trees_are_walked_in_order():
    tree = {"b": (1, "text"), "a": [2]}
    assert torch_tracing.tree_leaves(tree) == [1, "text", 2]
    assert torch_tracing.tree_map_only(int, lambda number: 2 * number, tree) == {"b": (2, "text"), "a": [4]}
