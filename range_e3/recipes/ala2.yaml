# Five backbone beads of alanine dipeptide (Wang et al., ACS Cent. Sci. 2019). Give --data.train with a bead file.
data:
  test_where: index % 5 == 4
  valid_fraction: 0.1
model:
  backbone: painn
  cutoff: 6.0
  layers: 2
  channels: 16
  radial_functions: 12
  master_channels: 16
train:
  epochs: 30
  batch_size: 128
  learning_rate: 0.02
