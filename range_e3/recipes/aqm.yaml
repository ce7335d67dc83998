# AQM, split by molecule: `range-e3 prepare aqm/gas --out shards`.
model:
  backbone: painn
  channels: 144
  masters: 3
  heads: 8
  master_channels: 432
train:
  epochs: 200
  batch_size: 32
  learning_rate: 0.03
  energy_weight: 100
