# Masters and electrostatics, each alone and together. Give it after a recipe, which sets the kind of masters:
# range-e3 ablate --config water-born --config scripts/studies/long-range.yaml --data.train water.xyz --out DIR
variants:
  local: {model.long_range: none, model.electrostatics: false}
  masters: {model.long_range: range, model.electrostatics: false}
  electrostatics: {model.long_range: none, model.electrostatics: true}
  both: {model.long_range: range, model.electrostatics: true}
