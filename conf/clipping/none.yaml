# To leave gradients as they are. Their norm is still logged.
_target_: framework.optim.NoClipping
