# When parameter groups have gradients of very different sizes: limit each group's norm.
_target_: framework.optim.ClipPerGroup
max_norm: 1.0
norm_type: 2.0
