# The xTB dimers of scripts/make_dimers.py.
data:
  relative_to: [energyA, energyB]
model:
  backbone: painn
  layers: 2
  channels: 32
  master_channels: 32
  tensor_channels: 8
train:
  epochs: 50
  batch_size: 16
  learning_rate: 0.03
  energy_weight: 100
