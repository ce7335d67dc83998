# The xTB rods of scripts/make_nacl_rods.py. Give --data.train range_e3/demo/rods.xyz.
data:
  test_where: index >= 340
  valid_fraction: 0.06
model:
  cutoff: 3.5  # the rods are 10 Å long
  layers: 2
  channels: 16
  edge_degree: 2
  radial_functions: 12
  radial_widths: [32]
  master_channels: 32
  tensor_channels: 8
  size_gate: false  # the atom count alone would tell the two rods apart
train:
  epochs: 30
  batch_size: 10
  learning_rate: 0.05
  energy_weight: 10
