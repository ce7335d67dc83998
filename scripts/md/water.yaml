# Periodic water.
timestep: 0.5
time: 20
friction: 5
observe:
  rdf: [O/O, O/H, H/H]
  skip: 4
