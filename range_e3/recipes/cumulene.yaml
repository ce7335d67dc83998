# Cumulenes of 3 to 14 carbons (Batatia, Schaaf et al., ICLR 2024). Give --data.train train.xyz --data.valid valid.xyz.
model:
  cutoff: 4.1
  channels: 32
  layers: 3
  edge_degree: 3
  correlation: 2
  radial_widths: [32, 32]
  # The energy has a cusp where the two ends' pooled tensors cancel: those of degree 2 in an even chain, 3 in an odd one.
  master_degree: 3
  # An odd chain is lowest when twisted, and an even one when flat. The shells tell them apart at any length.
  centroid_shells: 4
  absolute_lengths: false  # or the model learns each length by heart
train:
  epochs: 300
  batch_size: 10
  learning_rate: 0.08
  energy_weight: 5
  outlier_factor: 3  # a few labels beside the cusp belong to another electronic state
