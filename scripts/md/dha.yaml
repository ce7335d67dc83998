# The paper's DHA run: range-e3 md MODEL dha.xyz --config scripts/md/dha.yaml --out DIR
replicas: 10
time: 16000
write_every: 1000
log_every: 1000
observe:
  gyration: all
