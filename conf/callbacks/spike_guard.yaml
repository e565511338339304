# When bad batches or loss spikes could ruin a long run: skips outliers, and rolls back on divergence.
spike_guard:
  _target_: framework.callbacks.SpikeGuard
  threshold: 6.0
  window: 50
  patience: 25
  save_every: 100
  retries: 3
