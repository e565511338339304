# The usual choice: Adam with decoupled weight decay.
_target_: torch.optim.AdamW
lr: 1e-3
weight_decay: 0.01
betas: [0.9, 0.999]
