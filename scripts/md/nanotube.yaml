# The paper's double-walled nanotube: how far one tube has slid along the other.
replicas: 2
time: 16000
write_every: 1000
log_every: 1000
observe:
  offset: [molecule0, molecule1]
