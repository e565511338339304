# When the model fits one device: every rank holds all of it.
_target_: framework.parallel.DDP
