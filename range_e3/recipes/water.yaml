# Liquid water (Cheng et al., PNAS 116, 1110, 2019). Give --data.train water.xyz.
data:
  test_where: index % 10 == 9
model:
  backbone: painn
  cutoff: 4.5
  layers: 2
  channels: 32
  master_channels: 32
  zbl: true
train:
  epochs: 40
  batch_size: 1
  learning_rate: 0.04
  energy_weight: 10
