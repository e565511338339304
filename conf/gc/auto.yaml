# When a task makes large reference cycles at every step: Python decides when to collect.
_target_: framework.AutoGC
