# When the right duration is unknown: stop once the objective no longer improves.
early_stopping: {_target_: framework.callbacks.EarlyStopping, patience: 3, min_delta: 0.0}
