# The paper's buckyball catcher: the distance between host and guest.
replicas: 5
time: 16000
write_every: 1000
log_every: 1000
observe:
  distance: [molecule0, molecule1]
