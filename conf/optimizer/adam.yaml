# To reproduce work that used Adam, whose weight decay is an L2 penalty.
_target_: torch.optim.Adam
lr: 1e-3
weight_decay: 0.0
betas: [0.9, 0.999]
