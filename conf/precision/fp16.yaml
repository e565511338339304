# For GPUs without bfloat16: float16 with loss scaling.
_target_: framework.optim.FP16
