"""A copy of a model that only predicts."""

import copy

import torch

from backbones.layers.tables import tabulate
from range_e3.model.force_field import ForceField


def freeze(model: ForceField, tables: bool = True) -> ForceField:
    """With `tables`, a float32 model looks its radial functions up in splines. A float64 model stays exact."""
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    if tables and frozen.dtype == torch.float32 and not frozen.tabulated:
        frozen.tabulated = tabulate(frozen.backbone)
    return frozen
