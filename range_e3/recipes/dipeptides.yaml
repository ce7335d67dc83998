# Polar dipeptides from SPICE (King et al., Nat. Commun. 16, 8763, 2025). Give --data.train train.xyz --data.valid valid.xyz.
model:
  long_range: none
  cutoff: 3.8
  channels: 64
  hidden_degree: 2
  radial_widths: [32, 32]
  electrostatics: true
train:
  epochs: 120
  batch_size: 4
  born_charges_weight: 0  # or those of the validation set would help to pick the best epoch
