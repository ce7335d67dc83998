# One change at a time. Give it after a recipe:
#   python scripts/ablate.py --config scripts/configs/carbon-chain.yaml --config scripts/studies/masters-ablation.yaml ...
variants:
  recipe: {}
  1 master: {model.masters: 1}
  4 masters: {model.masters: 4}
  1 head: {model.heads: 1}
  no encoding: {model.encoding: false}
  size gate on: {model.size_gate: true}
