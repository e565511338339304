# When you know how many examples fit in memory, whatever the batch and the ranks.
_target_: framework.data.MicroBatchAccumulation
size: ???
