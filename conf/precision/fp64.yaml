# To check arithmetic: the model and floating inputs are cast to float64.
_target_: framework.optim.FP64
