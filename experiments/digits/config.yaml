# The default job: a small network that reads handwritten digits, in a few seconds and offline.
defaults:
  - override /data: digits
model: {_target_: framework.experiments.digits.digits.MLP, width: 128, dropout: 0.2}
task:
  _target_: framework.Supervised
  criterion: {_target_: torch.nn.CrossEntropyLoss}
  metrics:
    accuracy: {_target_: framework.accuracy, _partial_: true}
data: {batch_size: 64}
optimizer: {lr: 3e-3}
duration: 50epochs
