# To compute in bfloat16 on any device, with weights in their own dtype.
_target_: framework.optim.BF16
