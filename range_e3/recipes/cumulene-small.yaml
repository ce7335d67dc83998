# A smaller model than `cumulene`, for comparing kinds of masters. It often fails on lengths that training lacks.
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
