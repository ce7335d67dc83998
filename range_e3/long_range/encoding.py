"""Where an atom sits in its structure, as far as that is independent of rotation and of wrapping."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backbones.kernels import Kernel, Rows
from data_lmdb import Batch
from range_e3.config import ModelConfig
from range_e3.lattice import Lattice

GAUSSIANS = 10


def structure_mean(values: Tensor, batch: Batch) -> Tensor:  # [atoms, k] → [structures, k]
    if len(batch) == 1:
        return values.mean(0, keepdim=True)
    return values.new_zeros(len(batch), values.shape[1]).index_add(0, batch.structure, values) / batch.sizes[:, None]


def centroid_offsets(batch: Batch) -> Tensor:  # [atoms, 3] Å, float64
    """r_i - centroid, projected onto the directions that are not periodic: all for a molecule, none in bulk."""
    if batch.pbc.is_cpu and batch.pbc.all():
        return torch.zeros_like(batch.positions)
    means = structure_mean(batch.positions, batch)
    offsets = batch.positions - (means if len(batch) == 1 else means.index_select(0, batch.structure))
    if not batch.may_be_periodic:
        return offsets
    return (offsets[:, None] @ Lattice(batch).open_projector()[batch.structure])[:, 0]


def encoding_size(config: ModelConfig) -> int:
    return (GAUSSIANS + 2 * bool(config.absolute_lengths)) * config.encoding


@dataclass(frozen=True)
class EncodingFormula:
    """From u_i and its structure's mean |u|²: the encoding, and u_i / g. Input 2 is the published radius, if used."""

    smooth_radius: bool
    absolute_lengths: bool

    def __call__(self, rows: Rows) -> None:
        offset = rows.read(0, (3,))
        inverse_g = rows.apply("rsqrt", rows.read(1, (1,), at=0)[0] + 1)  # the 1 Å² is for one atom, and for bulk
        direction = offset * inverse_g
        if self.smooth_radius:
            squared = (direction * direction).sum(0) * 0.25 + 0.01
            radius = squared * rows.apply("rsqrt", squared)
        else:
            radius = rows.read(2, (1,))[0]
        distances = rows.stack([radius * (GAUSSIANS - 1) - centre for centre in range(GAUSSIANS)])
        lengths = [inverse_g * 3, inverse_g * inverse_g * 9] * self.absolute_lengths
        rows.add(0, rows.stack([*rows.apply("exp", distances * distances * -0.5), *lengths]))
        rows.add(1, direction)


class Encoding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.used, self.smooth = config.encoding, bool(config.smooth_radius)
        self.size = GAUSSIANS + 2 * bool(config.absolute_lengths)
        self.kernel = Kernel(EncodingFormula(self.smooth, bool(config.absolute_lengths)))

    def forward(self, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:  # [atoms, encoding_size], [atoms, 3]
        offsets = centroid_offsets(batch).to(dtype)
        squared = (offsets * offsets).sum(1, keepdim=True)
        inputs = [
            offsets,
            structure_mean(squared, batch),
            *([] if self.smooth else [_published_radius(squared, batch)]),
        ]
        encoding, direction = self.kernel(inputs, [(len(offsets), self.size), offsets.shape], [batch.structure])
        return encoding if self.used else encoding[:, :0], direction


def _published_radius(squared: Tensor, batch: Batch) -> Tensor:  # [atoms, 1]
    """|u_i| / max |u_j|. On the centroid, up to rounding, it is zero and so is its gradient."""
    away = squared > 1e-20
    distance = torch.where(away, squared, 1.0).sqrt() * away
    largest = distance.new_zeros(len(batch), 1).scatter_reduce(0, batch.structure[:, None], distance, "amax")
    return distance / torch.where(largest > 0, largest, 1.0)[batch.structure]
