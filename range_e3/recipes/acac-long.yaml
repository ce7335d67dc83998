# Acetylacetone, in about an hour on one core. Give --data.train train_300K.xyz and --data.test test_MD_300K.xyz.
model:
  long_range: none
  cutoff: 3.5
  channels: 64
  hidden_degree: 2
train:
  epochs: 1150
  batch_size: 10
  learning_rate: 0.035
  energy_weight: 10
