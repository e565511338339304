"""torch's private operations do what their public counterparts do."""

import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

from framework.compat import torch_ops


def test_run_backward_accumulates_as_backward_does():
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    for _ in range(2):
        torch_ops.run_backward((weight.square().sum(),), (torch.tensor(3.0),), False, False, ())
    assert weight.grad.tolist() == [12, 24]


def test_foreach_operations_act_on_each_tensor():
    tensors = [torch.tensor([6.0, 8.0]), torch.tensor([[2.0]])]
    assert torch.stack(torch_ops.foreach_norm(tensors, 2, dtype=torch.float64)).tolist() == [10, 2]
    torch_ops.foreach_div_(tensors, torch.tensor(2.0))
    torch_ops.foreach_lerp_(tensors, [torch.zeros(2), torch.zeros(1, 1)], 0.25)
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
        torch_ops.fused_sgd_(*arguments, [], momentum=0, dampening=0, nesterov=False, is_first_step=False, **options)
    else:
        kernel = torch_ops.fused_adam_ if optimizer is Adam else torch_ops.fused_adamw_
        state = ([torch.zeros(2)], [torch.zeros(2)], [], [torch.tensor(1.0)])
        kernel(*arguments, *state, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, **options)
    torch.testing.assert_close(weight, expected.detach())


def test_the_loss_scale_grows_after_clean_steps_and_backs_off_after_an_overflow():
    scale = torch.tensor(8.0)
    clean_steps = torch.tensor(0, dtype=torch.int32)
    seen = []
    for overflow in (0.0, 0.0, 1.0):
        torch_ops.update_loss_scale_(scale, clean_steps, torch.tensor(overflow), 2.0, 0.5, 2)
        seen.append(float(scale))
    assert seen == [8, 16, 8]


@pytest.mark.parametrize("register", [SGD.register_step_pre_hook, SGD.register_step_post_hook])
def test_step_hooks_are_seen(register):
    optimizer = SGD([nn.Parameter(torch.zeros(1))])
    assert not any(torch_ops.step_hooks(optimizer))
    register(optimizer, print)
    assert any(torch_ops.step_hooks(optimizer))


def test_a_loss_shows_its_reduction():
    outputs = torch.zeros(2, requires_grad=True)
    for reduction in ("none", "mean", "sum"):
        assert torch_ops.loss_reduction(F.mse_loss(outputs, torch.ones(2), reduction=reduction).grad_fn) == reduction
    assert torch_ops.loss_reduction(outputs.sum().grad_fn) is None


def test_a_scheduler_does_not_warn_about_an_optimizer_marked_as_stepped():
    optimizer = SGD([nn.Parameter(torch.zeros(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_ops.mark_as_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_an_optimizer_and_a_dispatch_mode_can_be_used_without_importing_the_compiler():
    script = """
import sys, torch
from framework.compat.torch_ops import optimizers_without_dynamo
from framework.compat.torch_tracing import EagerDispatchMode

class Watching(EagerDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

method = torch.optim.Optimizer.add_param_group
with optimizers_without_dynamo(), Watching():
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
assert "torch._dynamo" not in sys.modules and torch.optim.Optimizer.add_param_group is method
"""
    subprocess.run([sys.executable, "-c", script], check=True)
