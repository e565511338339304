# @package _global_
# Before a long run: a few steps through training, logging, evaluation, saving and export.
duration: 4
scheduler: {_target_: framework.Schedule, start: 1.0, phases: null}
log: {every: 1}
evaluate: {every: 2, batches: 2}
