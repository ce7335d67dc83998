# The xTB conformers of scripts/make_dha_conformers.py.
model:
  backbone: painn
  layers: 2
  channels: 32
  master_channels: 32
  tensor_channels: 8
  mesh: [5, 3, 2]
train:
  epochs: 6
  batch_size: 4
  learning_rate: 0.05
  energy_weight: 100
