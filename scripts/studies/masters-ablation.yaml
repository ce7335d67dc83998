# One change at a time to degree-2 masters. Give it after a recipe:
#   python scripts/ablate.py --config scripts/configs/cumulene.yaml --config scripts/studies/masters-ablation.yaml ...
train:
  epochs: 60
variants:
  recipe: {}
  1 master: {model.masters: 1}
  4 masters: {model.masters: 4}
  1 head: {model.heads: 1}
  no encoding: {model.encoding: false}
  no size gate: {model.size_gate: false}
  solid harmonics: {model.solid_harmonics: true}
