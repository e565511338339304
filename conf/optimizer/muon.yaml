# To reach a loss in fewer steps: Muon on the hidden matrices, and AdamW on the rest.
_target_: framework.optim.Muon
lr: 1e-3
weight_decay: 0.1
momentum: 0.95
adjust_lr_fn: match_rms_adamw  # so that one rate suits both optimizers
groups:
  rest:
    kinds: [bias, norm, embedding, head, vector]
    optimizer:
      _target_: torch.optim.AdamW
      lr: ${....lr}
      weight_decay: ${....weight_decay}
      betas: [0.9, 0.95]
