# @package _global_
# To check that the model can learn at all: train on one batch, whose loss should fall to nearly zero.
duration: 200
scheduler: {_target_: framework.Schedule, start: 1.0, phases: null}
data: {limit: "${data.batch_size}"}
log: {every: 20}
evaluate: {every: null, batches: 2}
