# C10H2 and C10H3+ (Ko et al., Nat. Commun. 12, 398, 2021). Give --data.train input.data.
data:
  test_where: index % 4 == 3
  valid_fraction: 0.1
model:
  cutoff: 3.0
  channels: 16
  edge_degree: 2
  radial_widths: [32, 32]
  # Either would tell the two molecules apart, and only attention is meant to see the far end.
  charge_input: false
  size_gate: false
train:
  epochs: 200
  batch_size: 8
  learning_rate: 0.08
  energy_weight: 10
