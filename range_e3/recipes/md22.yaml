# One molecule of MD22 with its usual split, such as `range-e3 prepare md22/DHA --out shards`.
model:
  backbone: painn
  channels: 144
  masters: 3
  heads: 8
  master_channels: 432
  mesh: [7, 3, 3]
  mesh_cutoff: 5.0
train:
  epochs: 500
  batch_size: 8
  learning_rate: 0.03
  energy_weight: 100
