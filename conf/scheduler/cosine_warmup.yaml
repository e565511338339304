# The usual choice when the run's length is known.
_target_: framework.Schedule
start: 0.01
phases:
  warmup: {duration: 5%, to: 1.0, curve: linear}
  decay: {duration: rest, to: 0.1, curve: cosine}
step_on: step
