# When the right length is unknown: cut the rate after evaluations in which the objective did not improve.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 1
