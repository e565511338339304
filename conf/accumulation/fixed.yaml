# To divide each rank's share of the batch into a number of microbatches.
_target_: framework.data.FixedAccumulation
steps: 1
