# For fine-tuning: a warm-up, then a straight line down to 0.
_target_: framework.Schedule
start: 0.01
phases:
  warmup: {duration: 5%, to: 1.0, curve: linear}
  decay: {duration: rest, to: 0.0, curve: linear}
step_on: step
