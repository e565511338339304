# To see which layer goes wrong: statistics of gradients, weights, updates and activations.
statistics:
  _target_: framework.callbacks.Statistics
  every: 100
  by: layer  # or group
  quantiles: [0.01, 0.5, 0.99]
  samples: 1024
  activations: true
  histograms: true
  noise_smoothing: 0.8
