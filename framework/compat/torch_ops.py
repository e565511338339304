"""torch's private operations. They are aliases, because a training step calls them and must not pay for a wrapper."""

from functools import partial

import torch
from torch.autograd.graph import _engine_run_backward

# Called as `run_backward((scalar,), (gradient,), False, False, ())`, this is `scalar.backward(gradient)` without the
# checks in Python, which take a tenth of a small model's backward pass.
run_backward = partial(_engine_run_backward, allow_unreachable=True, accumulate_grad=True)

# One operation on a list of tensors. torch's optimizers are built on these, but they have no public names.
foreach_lerp_ = torch._foreach_lerp_
