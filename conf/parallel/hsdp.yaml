# For several machines: shard within each, and replicate across them.
_target_: framework.parallel.HSDP
