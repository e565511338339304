# When mixed precision is suspected of a problem.
_target_: framework.optim.FP32
