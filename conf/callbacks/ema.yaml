# For smoother final weights: evaluate and export a moving average.
ema: {_target_: framework.callbacks.EMA, decay: 0.999, warmup: true, every: 1}
