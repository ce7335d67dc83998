"""A copy of a model that only predicts."""

import copy

import torch

from backbones.layers.pair_tables import PairTables, depends_on_elements
from backbones.layers.tables import tabulate
from range_e3.model.force_field import ForceField


def freeze(model: ForceField, tables: bool = True) -> ForceField:
    """With `tables`, a float32 model looks its radial functions up in splines. A float64 model stays exact."""
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    if not tables or frozen.dtype != torch.float32 or frozen.tabulated:
        return frozen
    if depends_on_elements(frozen.backbone):
        frozen.pair_tables = PairTables(frozen.backbone)
        frozen.tabulated = True
    else:
        frozen.tabulated = tabulate(frozen.backbone)
    return frozen
