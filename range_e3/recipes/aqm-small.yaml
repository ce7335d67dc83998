# The xTB molecules of scripts/make_organic_molecules.py.
model:
  backbone: painn
  layers: 2
  channels: 32
  master_channels: 32
  tensor_channels: 8
train:
  epochs: 10
  batch_size: 4
  learning_rate: 0.05
  energy_weight: 100
