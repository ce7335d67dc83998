"""Three axes for each structure: its periodic cell vectors, and principal axes in place of the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from data_lmdb import Batch
from range_e3.lattice import Lattice
from range_e3.long_range.encoding import centroid_offsets, structure_mean

DEGENERATE = 1e-8  # Å²; variances that are closer count as equal


class Frame(NamedTuple):
    """A principal axis has an arbitrary sign, so what uses one must be even in it."""

    axes: Tensor  # [structures, 3, 3] rows: a cell vector in Å, or a unit vector; greatest variance first
    coordinates: Tensor  # [atoms, 3] in cells from the origin, or in Å from the centroid


def find_frame(batch: Batch) -> Frame:
    lattice, offsets = Lattice(batch), centroid_offsets(batch)
    covariance = structure_mean((offsets[:, :, None] * offsets[:, None]).flatten(1), batch).view(-1, 3, 3)
    # Periodic directions get the eigenvalue -1, below every variance.
    directions = _eigenvectors(covariance + lattice.open_projector() - torch.eye(3).to(covariance))
    rank = ((~batch.pbc).cumsum(1) - 1).clamp(min=0)
    principal = directions.take_along_dim(rank[:, :, None], dim=1) * ~batch.pbc[:, :, None]
    along_cell = lattice.dual[batch.structure] @ batch.positions[:, :, None]
    along_principal = principal[batch.structure] @ offsets[:, :, None]
    return Frame(lattice.vectors + principal, (along_cell + along_principal)[:, :, 0])


def _eigenvectors(matrix: Tensor) -> Tensor:  # [structures, 3, 3] rows, by falling eigenvalue
    """Their first derivative is exact, by perturbation theory. Between equal eigenvalues it is 0 in place of NaN."""
    values, vectors = torch.linalg.eigh(matrix.detach())
    gaps = values[:, None] - values[:, :, None]
    turn = vectors.mT @ (matrix - matrix.detach()) @ vectors / torch.where(gaps.abs() > DEGENERATE, gaps, torch.inf)
    return (vectors + vectors @ turn).mT.flip(1)
