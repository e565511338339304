# For short runs and debugging: the rate never changes.
_target_: framework.Schedule
start: 1.0
phases: {}
step_on: step
