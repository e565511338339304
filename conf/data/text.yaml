# For a language model on text files, by character or by byte. The last tenth is for validation.
defaults: [dataset, _self_]
path: ???
vocabulary: ${.path}  # the files whose characters are numbered
unit: character
context: 64
val_share: 0.1
train:
  _target_: framework.data.Text
  split: train
  path: ${..path}
  vocabulary: ${..vocabulary}
  unit: ${..unit}
  context: ${..context}
  val_share: ${..val_share}
val:
  _target_: framework.data.Text
  split: val
  path: ${..path}
  vocabulary: ${..vocabulary}
  unit: ${..unit}
  context: ${..context}
  val_share: ${..val_share}
