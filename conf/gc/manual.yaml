# The usual choice: all ranks collect garbage at the same steps, so none waits for another.
_target_: framework.ManualGC
every: 10
full_every: 1000
