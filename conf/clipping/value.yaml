# To limit each element of the gradient.
_target_: framework.optim.ClipValue
max_value: 1.0
