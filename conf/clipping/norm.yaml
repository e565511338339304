# The usual choice: limit the norm of all gradients together.
_target_: framework.optim.ClipNorm
max_norm: 1.0
norm_type: 2.0
