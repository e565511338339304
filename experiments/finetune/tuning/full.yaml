# @package _global_
# To train every weight. The result is a model of its own.
optimizer: {lr: 5e-5}
