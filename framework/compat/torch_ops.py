"""torch's private operations, and what it keeps private about optimizers.

What a training step calls is an alias and not a function, so that the step does not pay for a wrapper.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

import torch
from torch.autograd.graph import Node, _engine_run_backward
from torch.optim import Optimizer

# Called as `run_backward((scalar,), (gradient,), False, False, ())`, this is `scalar.backward(gradient)` without the
# checks in Python, which take a tenth of a small model's backward pass.
run_backward = partial(_engine_run_backward, allow_unreachable=True, accumulate_grad=True)

# Each is one operation on a list of tensors. torch's optimizers are built on these, but they have no public names.
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm

# The kernels of `fused=True`. Only here can a caller give `grad_scale` and `found_inf` without a GradScaler.
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_

# The kernel of `GradScaler.update`, whose public form insists on unscaling the gradients in a pass of its own.
update_loss_scale_ = torch._amp_update_scale_

# Returns an optimizer's two tables of step hooks. torch can register such a hook, but not say whether there is one.
step_hooks = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def loss_reduction(node: Node | None) -> str | None:
    """Return "none", "mean" or "sum" if this autograd node is one of torch's losses. Only the node remembers that."""
    number = getattr(node, "_saved_reduction", None)
    return None if number is None else ("none", "mean", "sum")[number]


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that `optimizer.step()` was never called, as is so when kernels update it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


@contextmanager
def optimizers_without_dynamo() -> Iterator[None]:
    """Let optimizers be constructed without importing torch's compiler, which takes as long as importing torch.

    `Optimizer.add_param_group` has a decorator that imports the compiler only to hide the method from it.
    """
    decorated = Optimizer.add_param_group
    Optimizer.add_param_group = inspect.unwrap(decorated)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.add_param_group = decorated  # type: ignore[method-assign]
