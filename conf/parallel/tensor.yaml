# When single layers are too large or too slow: divide those that parallel.plan names.
_target_: framework.parallel.TensorParallel
