# To let a policy of your own set live hyperparameters.
controller:
  _target_: framework.callbacks.Controller
  policy:
    _target_: ???  # a class whose instances map an observation to actions
  actions: {lr_scale: [0.25, 4.0]}
  every: 10
  groups: null
