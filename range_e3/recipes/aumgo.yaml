# Au2 on MgO, with and without aluminium (Ko et al., Nat. Commun. 12, 398, 2021): `range-e3 prepare aumgo --out shards`.
model:
  cutoff: 5.0
  layers: 2
  channels: 144
  masters: 3
  heads: 8
  master_channels: 432
  periodic_encoding: true  # the slab is stored as a bulk cell, where the centroid says nothing
train:
  epochs: 300
  batch_size: 4
  learning_rate: 0.03
  energy_weight: 10
