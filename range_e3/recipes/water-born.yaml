# 100 boxes of liquid water, RPBE-D3 (Schmiedmayer and Kresse, arXiv 2404.19674). Give --data.train water.xyz.
data:
  valid_where: index >= 85
model:
  long_range: none
  cutoff: 4.5
  channels: 32
  edge_degree: 2
  radial_widths: [32, 32]
  electrostatics: true
  permittivity: 1.78
train:
  epochs: 60
  batch_size: 1
  born_charges_weight: 0  # so that they test what forces alone teach
