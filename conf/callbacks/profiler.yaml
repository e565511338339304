# To find the slow operators: torch's profiler for a few steps.
profiler:
  _target_: framework.callbacks.Profiler
  after: 10
  steps: 5
  every: null
  shapes: false
  memory: false
  stacks: false
