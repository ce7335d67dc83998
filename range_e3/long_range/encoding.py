"""Where an atom sits in its structure, as far as that is independent of rotation and of wrapping."""

import torch
from torch import Tensor

from data_lmdb import Batch
from range_e3.config import ModelConfig
from range_e3.lattice import Lattice

GAUSSIANS = 10


def structure_mean(values: Tensor, batch: Batch) -> Tensor:  # [atoms, k] → [structures, k]
    return values.new_zeros(len(batch), values.shape[1]).index_add(0, batch.structure, values) / batch.sizes[:, None]


def centroid_offsets(batch: Batch) -> Tensor:  # [atoms, 3] Å, float64
    """r_i - centroid, projected onto the directions that are not periodic: all for a molecule, none in bulk."""
    offsets = batch.positions - structure_mean(batch.positions, batch).index_select(0, batch.structure)
    if not batch.may_be_periodic:
        return offsets
    return (offsets[:, None] @ Lattice(batch).open_projector()[batch.structure])[:, 0]


def inverse_gyration_squared(offsets: Tensor, batch: Batch) -> Tensor:  # [atoms, 3] Å → [atoms, 1]
    """1 / g², with g² = mean |u|² + 1 Å², which stays positive for one atom and in bulk."""
    mean = structure_mean(offsets.square().sum(1, keepdim=True), batch)
    return (mean + 1).reciprocal().index_select(0, batch.structure)


def encoding_size(config: ModelConfig) -> int:
    return (GAUSSIANS + 2 * bool(config.absolute_lengths)) * config.encoding


def encode(
    config: ModelConfig,
    offsets: Tensor,  # [atoms, 3] Å
    inverse_g2: Tensor,  # [atoms, 1]
    batch: Batch,
) -> Tensor:  # [atoms, encoding_size]
    if not config.encoding:
        return offsets.new_zeros(len(offsets), 0)
    squared = offsets.square().sum(1, keepdim=True)
    radius = (squared * inverse_g2 / 4 + 0.01).sqrt() if config.smooth_radius else _published_radius(squared, batch)
    centres = torch.arange(GAUSSIANS, dtype=offsets.dtype, device=offsets.device)
    gaussians = torch.exp(-0.5 * (radius * (GAUSSIANS - 1) - centres).square())
    if not config.absolute_lengths:
        return gaussians
    return torch.cat([gaussians, 3 * inverse_g2.sqrt(), 9 * inverse_g2], dim=1)


def _published_radius(squared: Tensor, batch: Batch) -> Tensor:  # [atoms, 1]
    """|u_i| / max |u_j|. On the centroid, up to rounding, it is zero and so is its gradient."""
    away = squared > 1e-20
    distance = torch.where(away, squared, 1.0).sqrt() * away
    largest = distance.new_zeros(len(batch), 1).scatter_reduce(0, batch.structure[:, None], distance, "amax")
    return distance / torch.where(largest > 0, largest, 1.0)[batch.structure]
