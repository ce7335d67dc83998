# Na8Cl8+ and Na9Cl8+ (Ko et al., Nat. Commun. 12, 398, 2021): `range-e3 prepare nacl --out shards`.
model:
  cutoff: 5.0
  layers: 2
  channels: 144
  masters: 3
  heads: 8
  master_channels: 432
  size_gate: false  # the atom count alone would tell the two clusters apart
train:
  epochs: 300
  batch_size: 16
  learning_rate: 0.03
  energy_weight: 10
