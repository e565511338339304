# A character-level GPT. It trains on data.path, or else on Tiny Shakespeare, which it downloads once.
defaults:
  - override /data: text
  - override /optimizer: muon
  - override /scheduler: wsd
model:
  _target_: framework.experiments.shakespeare.gpt.GPT
  vocabulary: {_target_: framework.data.vocabulary_size, path: "${data.vocabulary}", unit: "${data.unit}"}
  context: ${data.context}
  width: 128
  layers: 4
  heads: 4
  dropout: 0.0
task: {_target_: framework.NextToken}
data:
  path: {_target_: framework.experiments.shakespeare.corpus.download}
  context: 64
  batch_size: 12
  eval_batch_size: 32
optimizer:
  _target_: framework.optim.Muon  # so that another optimizer on the command line gets none of these
  lr: 1e-2
  weight_decay: 0.0
  momentum: 0.8
  ns_steps: 4
  groups:
    embedding: {lr: 4e-2}
scheduler:
  phases:
    hold: {until: 60%}
duration: 190
evaluate: {every: 100%}  # a pass over the validation text takes as long as a fifth of the training
parallel:
  plan: {"blocks.*.qkv": colwise, "blocks.*.out": rowwise, "blocks.*.up": colwise, "blocks.*.down": rowwise}
