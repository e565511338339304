# To bring your own datasets.
_target_: framework.Data
train: ???
val: null
test: null
collate: null
batch_size: 32
shuffle: true
drop_last: false
workers: 0
balance: false
