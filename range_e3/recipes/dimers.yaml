# Charged bio-dimers, 13 separations each, nearest first. Give --data.train charge-charge.xyz.
data:
  ignore_cell: true
  relative_to: [energyA, energyB]
  valid_where: index % 13 == 8
  test_where: index % 13 > 8
model:
  # Short, so that the backbone's own pairs cannot learn a part of the attraction that would end at the cutoff.
  cutoff: 3.0
  channels: 16
  edge_degree: 2
  radial_widths: [32, 32]
  masters: 4
  heads: 8
  size_gate: false  # for the paper's block too
train:
  epochs: 250
  batch_size: 8
  learning_rate: 0.04
  energy_weight: 100
