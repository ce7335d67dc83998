# A small PaiNN + RANGE for MD, on the xTB conformers of scripts/make_dha_conformers.py.
model:
  backbone: painn
  layers: 3
  channels: 32
  master_channels: 32
  zbl: true
train:
  epochs: 24
  batch_size: 4
  learning_rate: 0.04
  energy_weight: 10
