"""How much a model's long-range blocks do, so that the log shows one that training has silenced."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from backbones import SCALAR, Features
from data_lmdb import Structure, collate, sizes_of
from range_e3.long_range import Range
from range_e3.long_range.masters.recording import recorded_attention
from range_e3.model.force_field import ForceField
from range_e3.training.data.screening import evenly_spaced

SAMPLE_ATOMS = 300


def block_activity(model: ForceField, data: Sequence[Structure]) -> dict[str, dict]:
    """On a few evenly spaced structures, by layer.

    "updates" is the spread over atoms of what a block adds to the scalars, against the spread of the scalars
    themselves. A constant update tells the atoms nothing, so it counts as none. "master_shares" is the mean of λ β for
    each master.
    """
    if model.is_local:
        return {}
    count = int(np.clip(SAMPLE_ATOMS / sizes_of(data).mean(), 1, len(data)))
    batch = collate(evenly_spaced(data, count)).to(model.device)
    followed = model.config.resolved().get("range_layers", range(model.backbone.num_layers))
    updates: dict[str, float] = {}

    def watch(layer: int, before: Features, after: Features) -> None:
        if layer in followed:
            updates[str(layer)] = _spread(after[SCALAR] - before[SCALAR]) / (_spread(before[SCALAR]) or 1.0)

    if not isinstance(model.long_range, Range):
        with torch.no_grad():
            model.energy(batch, watch)
        return {"updates": updates}
    with torch.no_grad(), recorded_attention(model.long_range) as attention:
        model.energy(batch, watch)
    shares = {str(layer): found.heard().mean((0, 2)).tolist() for layer, found in attention.items()}
    return {"updates": updates, "master_shares": shares}


def _spread(scalars: Tensor) -> float:  # [atoms, 1, channels]
    return (scalars - scalars.mean(0)).square().mean().sqrt().item()
