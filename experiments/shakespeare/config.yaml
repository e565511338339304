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
  eval_batch_size: 64
optimizer: {lr: 5e-3, weight_decay: 0.0}
duration: 500
evaluate: {every: 50%}
parallel:
  plan: {"blocks.*.qkv": colwise, "blocks.*.out": rowwise, "blocks.*.up": colwise, "blocks.*.down": rowwise}
