# To share runs on Weights & Biases. With no login or network, it logs offline.
wandb: {_target_: framework.trackers.Wandb, project: null, entity: null, mode: null}
