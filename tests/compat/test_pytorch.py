"""torch's private names do what their public counterparts do, and what sharding and pipelines need."""

import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

from framework.compat import pytorch
from tests.processes import on_ranks


def test_run_backward_accumulates_as_backward_does():
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    for _ in range(2):
        pytorch.run_backward((weight.square().sum(),), (torch.tensor(3.0),), False, False, ())
    assert weight.grad.tolist() == [12, 24]


def test_foreach_operations_act_on_each_tensor():
    tensors = [torch.tensor([6.0, 8.0]), torch.tensor([[2.0]])]
    assert torch.stack(pytorch.foreach_norm(tensors, 2, dtype=torch.float64)).tolist() == [10, 2]
    pytorch.foreach_div_(tensors, torch.tensor(2.0))
    pytorch.foreach_lerp_(tensors, [torch.zeros(2), torch.zeros(1, 1)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[2.25, 3], [[0.75]]]


@pytest.mark.parametrize("skip", [0.0, 1.0])
@pytest.mark.parametrize("optimizer", [Adam, AdamW, SGD])
def test_a_fused_kernel_divides_the_gradient_or_skips(optimizer, skip):
    expected = nn.Parameter(torch.tensor([1.0, -2.0]))
    weight = expected.detach().clone()
    expected.grad = torch.tensor([0.5, 0.25])
    if not skip:
        optimizer([expected], lr=0.1, weight_decay=0.3).step()
    arguments = ([weight], [4 * expected.grad])
    options = {"lr": 0.1, "weight_decay": 0.3, "maximize": False}
    options |= {"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(skip)}
    if optimizer is SGD:
        pytorch.fused_sgd_(*arguments, [], momentum=0, dampening=0, nesterov=False, is_first_step=False, **options)
    else:
        kernel = pytorch.fused_adam_ if optimizer is Adam else pytorch.fused_adamw_
        state = ([torch.zeros(2)], [torch.zeros(2)], [], [torch.tensor(1.0)])
        kernel(*arguments, *state, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, **options)
    torch.testing.assert_close(weight, expected.detach())


def test_the_loss_scale_grows_after_clean_steps_and_backs_off_after_an_overflow():
    scale = torch.tensor(8.0)
    clean_steps = torch.tensor(0, dtype=torch.int32)
    seen = []
    for overflow in (0.0, 0.0, 1.0):
        pytorch.update_loss_scale_(scale, clean_steps, torch.tensor(overflow), 2.0, 0.5, 2)
        seen.append(float(scale))
    assert seen == [8, 16, 8]


@pytest.mark.parametrize("register", [SGD.register_step_pre_hook, SGD.register_step_post_hook])
def test_step_hooks_are_seen(register):
    optimizer = SGD([nn.Parameter(torch.zeros(1))])
    assert not any(pytorch.step_hooks(optimizer))
    register(optimizer, print)
    assert any(pytorch.step_hooks(optimizer))


def test_a_loss_shows_its_reduction():
    outputs = torch.zeros(2, requires_grad=True)
    for reduction in ("none", "mean", "sum"):
        assert pytorch.loss_reduction(F.mse_loss(outputs, torch.ones(2), reduction=reduction).grad_fn) == reduction
    assert pytorch.loss_reduction(outputs.sum().grad_fn) is None


def test_a_scheduler_does_not_warn_about_an_optimizer_marked_as_stepped():
    optimizer = SGD([nn.Parameter(torch.zeros(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    pytorch.mark_as_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_an_optimizer_and_a_dispatch_mode_can_be_used_without_importing_the_compiler():
    script = """
import sys, torch
from framework.compat.pytorch import optimizers_without_dynamo
from framework.compat.pytorch import EagerDispatchMode

class Watching(EagerDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

method = torch.optim.Optimizer.add_param_group
with optimizers_without_dynamo(), Watching():
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
assert "torch._dynamo" not in sys.modules and torch.optim.Optimizer.add_param_group is method
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_compiled_module_puts_the_prefix_before_its_names():
    compiled = torch.compile(nn.Linear(2, 2, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{pytorch.COMPILED_PREFIX}weight"]


def test_extra_state_is_stored_under_the_suffix():
    class Counting(nn.Module):
        def get_extra_state(self):
            return 3

    assert nn.Sequential(Counting()).state_dict() == {f"0.{pytorch.EXTRA_STATE_SUFFIX}": 3}


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize(("class_weights", "expected"), [(None, 3), (torch.tensor([0.5, 2.0]), 4.5)])
def test_a_summed_class_loss_has_saved_the_weight_of_its_targets(loss, class_weights, expected):
    scores = torch.zeros(4, 2, requires_grad=True)
    node = loss(scores, torch.tensor([0, 1, -100, 1]), class_weights, reduction="sum").grad_fn
    assert type(node).__name__ == pytorch.NLL_LOSS_NODE
    assert pytorch.saved_total_weight(node) == expected


def test_tensors_are_flattened_in_order_and_copied_back_in_place():
    matrix = torch.arange(6.0).view(2, 3).T
    scalar = torch.tensor(9.0)
    flat = pytorch.flatten_dense_tensors([matrix, scalar])
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 9]
    pytorch.foreach_copy_([matrix, scalar], pytorch.unflatten_dense_tensors(-flat, [matrix, scalar]))
    assert (matrix.tolist(), scalar.item()) == ([[0, -3], [-1, -4], [-2, -5]], -9)


def test_a_plain_tensor_is_its_own_shard():
    tensor = torch.ones(2)
    assert not pytorch.is_dtensor(tensor)
    assert pytorch.local_tensor(tensor) is tensor


def test_a_shard_knows_its_offsets_and_can_be_changed_in_place():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def change_shard():
        sharded = nn.Parameter(distribute_tensor(torch.arange(3.0)[None], init_device_mesh("cpu", (2,)), [Shard(1)]))
        pytorch.local_tensor(sharded).add_(10)
        return pytorch.is_dtensor(sharded), pytorch.shard_offsets(sharded), sharded.full_tensor().tolist()

    assert on_ranks(2, change_shard) == [(True, (0, 0), [[10, 11, 12]]), (True, (0, 2), [[10, 11, 12]])]


def test_every_kind_of_dropout_is_recognised():
    layers = [nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.Identity()]
    assert list(map(pytorch.is_dropout, layers)) == [True, True, True, False]


def test_a_module_of_torchs_own_is_compiled_in_place_and_both_ways_of_compiling_are_recognised():
    def main():
        graphs = []
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        assert not pytorch.is_compiled(model)
        assert pytorch.is_compiled(torch.compile(model, backend="eager"))
        pytorch.compile_in_place(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
        model(torch.zeros(2))
        assert pytorch.is_compiled(model) and len(graphs) == 1

    on_ranks(1, main)


def test_buffer_slots_cover_the_state_dict_and_follow_assignments():
    norm = nn.BatchNorm1d(2, affine=False)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    slots = pytorch.persistent_buffer_slots(norm)
    norm.running_mean = torch.ones(2)
    torch.testing.assert_close({name: table[name] for table, name in slots}, dict(norm.state_dict()))


@pytest.mark.parametrize("register", [torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook])
def test_gradient_hooks_are_seen(register):
    parameter = nn.Parameter(torch.zeros(1))
    assert not pytorch.has_gradient_hooks(parameter)
    register(parameter, print)
    assert pytorch.has_gradient_hooks(parameter)


def test_a_dispatch_mode_sees_which_operations_write_to_an_argument():
    seen = []

    class Watching(pytorch.EagerDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(pytorch.mutates_arguments(func))
            return func(*args, **(kwargs or {}))

    tensor = torch.zeros(1)
    with Watching():
        tensor.neg().neg_()
    assert seen == [False, True]


def test_views_are_told_from_copies():
    tensor = torch.zeros(2)
    assert pytorch.is_view(tensor[:1]) and not pytorch.is_view(tensor[:1].clone())


def test_fake_tensors_need_no_memory_and_follow_autocast():
    with pytorch.FakeTensorMode(), torch.autocast("cpu", torch.bfloat16):
        outputs = F.linear(torch.empty(2**40, 3), torch.empty(5, 3))
    assert (outputs.shape, outputs.dtype) == ((2**40, 5), torch.bfloat16)


def test_trees_are_walked_in_order():
    tree = {"b": (1, "text"), "a": [2]}
    assert pytorch.tree_leaves(tree) == [1, "text", 2]
    assert pytorch.tree_map_only(int, lambda number: 2 * number, tree) == {"b": (2, "text"), "a": [4]}
