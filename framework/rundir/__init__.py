"""The directories of runs and sweeps: every path in them, their locks, results and logs."""
