# For fewer updates in a run of epochs or tokens: double the batch as the gradient gets noisier.
batch_growth: {_target_: framework.callbacks.BatchGrowth, largest: 4096, fraction: 1.0, every: 5, measurements: 20}
