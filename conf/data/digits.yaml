# For a quick trial: 1,797 handwritten digits (Alpaydin and Kaynak), shipped with the package.
defaults: [dataset, _self_]
train: {_target_: framework.experiments.digits.digits.dataset, split: train}
val: {_target_: framework.experiments.digits.digits.dataset, split: val}
