# The job of trainers.py.
defaults:
  - override /scheduler: cosine_warmup
model: {_target_: tests.benchmarks.models.mlp}
task: {_target_: tests.benchmarks.models.mean_loss}
data:
  train: {_target_: tests.benchmarks.models.points}
  batch_size: 64
scheduler: {phases: {warmup: {duration: 10%}}}
precision: {_target_: framework.optim.FP32}
duration: 500
