# Bio-dimers, tested more than 4 Å beyond their initial distance: `range-e3 prepare biodimers --out shards`.
data:
  ignore_cell: true
model:
  backbone: painn
  channels: 144
  masters: 3
  heads: 8
  master_channels: 432
train:
  epochs: 300
  batch_size: 32
  learning_rate: 0.02
  energy_weight: 100
