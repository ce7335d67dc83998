# Cumulenes of 3 to 14 carbons (Batatia, Schaaf et al., ICLR 2024). Give --data.train train.xyz --data.valid valid.xyz.
model:
  cutoff: 3.0
  channels: 32
  layers: 2
  hidden_degree: 2
  edge_degree: 2
  radial_widths: [32, 32]
  master_degree: 2
train:
  epochs: 200
  batch_size: 10
  learning_rate: 0.1
  energy_weight: 5
