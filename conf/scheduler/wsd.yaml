# For a run that you may make longer: warm up, stay, and decay only at the end.
_target_: framework.Schedule
start: 0.01
phases:
  warmup: {duration: 5%, to: 1.0, curve: linear}
  hold: {until: 80%, to: 1.0, curve: linear}
  decay: {duration: rest, to: 0.0, curve: linear}
step_on: step
