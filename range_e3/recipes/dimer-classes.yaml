# One dimer of each of six classes at 10 separations, in a periodic box (Huguenin-Dumittan et al., J. Phys. Chem. Lett.
# 2023). Run `range-e3 prepare train-id*.xyz --out dimers`, and give --data.train dimers.
data:
  relative_to: [energyA, energyB]
  valid_where: index % 10 == 3  # a near one, since the far ones teach the tail
model:
  long_range: none
  cutoff: 4.5
  channels: 32
  edge_degree: 2
  radial_widths: [32, 32]
  charge_input: false  # or a molecule would be another beside an ion; its charges still sum to the total
  electrostatics: true
  smearing: 1.25
train:
  epochs: 300
  batch_size: 6
  energy_weight: 2000  # the far energies differ by less than 1 meV/atom
  losses: [closed-shells]  # or charges of 0.1 e on neutral molecules stand in for dispersion
