# To watch curves locally, with no account.
tensorboard: {_target_: framework.trackers.TensorBoard}
