# @package _global_
# To train low-rank adapters only, with far less memory and small checkpoints. The keys are peft.LoraConfig's.
model:
  lora: {r: 16, lora_alpha: 32, lora_dropout: 0.0, target_modules: all-linear}
optimizer: {lr: 5e-4}
checkpoint: {trainable_only: true}
