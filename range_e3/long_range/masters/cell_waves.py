"""An encoding of where an atom sits inside a periodic cell, from the longest waves of that cell.

e_i = Σ_k f(|k| L) Re(S_k exp(-i k·r_i)), with S_k = mean_j exp(i k·r_j) and L the cube root of the volume (for a slab
the root of the area, for a wire the period). It ignores translation, wrapping and the choice of lattice vectors. A
supercell has other longest waves, so its energy is no longer the multiple of its cell's.
"""

from dataclasses import replace
from math import inf, pi
from typing import NamedTuple

import torch
from torch import Tensor

from backbones.layers.geometry import envelope
from data_lmdb import Batch, find_pairs
from range_e3.lattice import Lattice, structure_mean

WINDOWS = 6
LARGEST_WAVENUMBER = 3.0  # |k| L / 2π: about 57 pairs of ±k, whatever the size and shape of a bulk cell
ENVELOPE_POWER = 6


class _Orders(NamedTuple):
    """The integers n of k = 2π n·b, for one of each pair ±k. All structures are padded to the same number."""

    integers: Tensor  # [structures, waves, 3] zero where padded
    is_padding: Tensor  # [structures, waves, 1]


def cell_waves(batch: Batch) -> Tensor:  # [atoms, WINDOWS], float64
    """e_in = ¼ Σ_k f_n(|k| L / 2π) Re(S_k exp(-i k·r_i)) for the atoms of `batch`. It is zero in a molecule."""
    if not batch.pbc.any():
        return batch.positions.new_zeros(len(batch.positions), WINDOWS)
    lattice = Lattice(batch)
    size = lattice.size()[:, None, None]  # L
    orders = _orders(batch, scaled_dual=lattice.dual.detach() * size.detach())

    waves = orders.integers @ lattice.dual  # [structures, waves, 3] k / 2π
    squares = waves.square().sum(-1, keepdim=True).masked_fill(orders.is_padding, 1.0)  # √0 has no gradient
    windows = _windows(squares.sqrt() * size / LARGEST_WAVENUMBER).masked_fill(orders.is_padding, 0.0)

    # Re(S_k exp(-i k·r_i)) = cos(k·r_i) mean_j cos(k·r_j) + sin(k·r_i) mean_j sin(k·r_j)
    phases = 2 * pi * (waves[batch.structure] @ batch.positions[:, :, None])[:, :, 0]
    overlaps = _times_its_mean(phases.cos(), batch) + _times_its_mean(phases.sin(), batch)
    half_sum = (overlaps[:, None] @ windows[batch.structure])[:, 0]  # the waves -k would add as much again
    return half_sum / 2


def _windows(scaled: Tensor) -> Tensor:  # [..., 1] → [..., WINDOWS]
    """Gaussians at 1 / WINDOWS, ..., 1, as wide as their spacing, times an envelope that ends at 1."""
    from_centres = scaled * WINDOWS - torch.arange(1, WINDOWS + 1).to(scaled)
    return torch.exp(-0.5 * from_centres.square()) * envelope(torch.relu(1 - scaled), ENVELOPE_POWER)


def _times_its_mean(values: Tensor, batch: Batch) -> Tensor:  # [atoms, waves] both
    return values * structure_mean(values, batch)[batch.structure]


def _orders(batch: Batch, scaled_dual: Tensor) -> _Orders:  # [structures, 3, 3] L b
    """They are the neighbours of a single point in the dual lattice, so the neighbour search finds them."""
    structures = torch.arange(len(batch), device=batch.sizes.device)
    origins = scaled_dual.new_zeros(len(batch), 3)
    points = replace(
        batch, positions=origins, structure=structures, sizes=torch.ones_like(structures), cell=scaled_dual
    )
    pairs = find_pairs(points, LARGEST_WAVENUMBER, reach=inf)

    counts = torch.bincount(pairs.first, minlength=len(batch))
    present = torch.arange(int(counts.max()), device=counts.device) < counts[:, None]
    integers = scaled_dual.new_zeros(*present.shape, 3)
    integers[present] = pairs.shift.to(integers.dtype)
    return _Orders(integers, is_padding=~present[:, :, None])
