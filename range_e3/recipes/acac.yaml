# Acetylacetone (Batatia et al., arXiv 2205.06643). Give --data.train train_300K.xyz and --data.test test_MD_300K.xyz.
model:
  channels: 32
  hidden_degree: 2
  radial_widths: [32, 32]
train:
  epochs: 250
  batch_size: 5
  learning_rate: 0.08
  energy_weight: 10
