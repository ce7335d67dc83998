# Acetylacetone (Batatia et al., arXiv 2205.06643).
#   range-e3 train --config scripts/configs/acac.yaml --data.train train_300K.xyz --out runs/acac
model:
  channels: 32
  hidden_degree: 2
train:
  epochs: 200
  batch_size: 5
  learning_rate: 0.06
