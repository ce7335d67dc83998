"""An encoding of where an atom sits inside a periodic cell, from the longest waves of that cell.

e_i = Σ_k f(|k| L) Re(S_k exp(-i k·r_i)), with S_k = mean_j exp(i k·r_j) and L the cube root of the volume (for a slab
the root of the area, for a wire the period). It ignores translation, wrapping and the choice of lattice vectors. A
supercell has other longest waves, so its energy is no longer the multiple of its cell's.
"""

from dataclasses import replace
from math import inf, pi

import torch
from torch import Tensor

from backbones.layers.geometry import envelope
from data_lmdb import Batch, find_pairs
from range_e3.lattice import Lattice, structure_mean

WINDOWS = 6
REACH = 3.0  # largest |k| L / 2π: about 57 pairs of ±k, whatever the size and shape of a bulk cell


def cell_waves(batch: Batch) -> Tensor:  # [atoms, WINDOWS], float64; zero for a molecule
    if not batch.pbc.any():
        return batch.positions.new_zeros(len(batch.positions), WINDOWS)
    lattice = Lattice(batch)
    dual, size = lattice.dual, lattice.size()
    orders, present = _orders(batch, dual.detach() * size.detach()[:, None, None])

    waves = orders @ dual  # [structures, waves, 3], k / 2π
    length = (waves.square().sum(-1, keepdim=True) + ~present).sqrt() * size[:, None, None] / REACH
    centres = torch.arange(1, WINDOWS + 1).to(length)
    windows = torch.exp(-0.5 * (length * WINDOWS - centres).square()) * envelope(torch.relu(1 - length), 6) * present

    phases = 2 * pi * (waves[batch.structure] @ batch.positions[:, :, None])[:, :, 0]
    cosine, sine = (part * structure_mean(part, batch)[batch.structure] for part in (phases.cos(), phases.sin()))
    return ((cosine + sine)[:, None] @ windows[batch.structure])[:, 0] / 2


def _orders(
    batch: Batch, scaled_dual: Tensor
) -> tuple[Tensor, Tensor]:  # [structures, waves, 3], [structures, waves, 1]
    """One of each pair ±n within REACH, padded with zeros: the neighbours of a single point in the dual lattice."""
    each = torch.arange(len(batch), device=batch.sizes.device)
    points = replace(
        batch, positions=scaled_dual[:, 0] * 0, structure=each, sizes=torch.ones_like(each), cell=scaled_dual
    )
    pairs = find_pairs(points, REACH, reach=inf)
    counts = torch.bincount(pairs.first, minlength=len(batch))
    present = torch.arange(int(counts.max()), device=counts.device) < counts[:, None]
    orders = scaled_dual.new_zeros(*present.shape, 3)
    orders[present] = pairs.shift.to(orders.dtype)
    return orders, present[:, :, None]
