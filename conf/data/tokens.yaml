# For a language model on a file of token ids, which is memory-mapped. The last tenth is for validation.
defaults: [dataset, _self_]
path: ???
dtype: uint16
context: 1024
val_share: 0.1
train:
  _target_: framework.data.Tokens
  split: train
  path: ${..path}
  dtype: ${..dtype}
  context: ${..context}
  val_share: ${..val_share}
val:
  _target_: framework.data.Tokens
  split: val
  path: ${..path}
  dtype: ${..dtype}
  context: ${..context}
  val_share: ${..val_share}
