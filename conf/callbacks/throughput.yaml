# To see the speed, the memory, and whether data, compute or saving takes the time.
throughput: {_target_: framework.callbacks.Throughput}
