# A Hugging Face causal language model, tuned on the prompts and responses in data.path.
defaults:
  - _self_
  - tuning: full
  - override /scheduler: cosine_warmup
model:
  _target_: framework.experiments.finetune.pretrained.load_model
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # on the hub, or a folder
  dtype: fp32
task: {_target_: framework.CausalLM}
data:
  path: ???
  val_path: null
  val_fraction: 0.05  # of the prompts in path, unless there is a val_path
  fields: {prompt: prompt, response: response, system: system}
  max_length: 1024
  too_long: refuse  # or truncate, or skip
  train: &examples
    _target_: framework.experiments.finetune.examples.load_split
    split: train
    tokenizer: ${model.name}
    path: ${data.path}
    val_path: ${data.val_path}
    val_fraction: ${data.val_fraction}
    fields: ${data.fields}
    max_length: ${data.max_length}
    too_long: ${data.too_long}
  val: {<<: *examples, split: val}
  # No attention mask: padding comes last, where a causal model cannot see it.
  collate: {_target_: framework.Pad}
  batch_size: 8
optimizer: {weight_decay: 0.0}
duration: 3epochs
log: {every: 10}
export:
  hook: {_target_: framework.experiments.finetune.pretrained.complete_export, tokenizer: "${model.name}"}
