"""Three axes for each structure: its periodic cell vectors, and principal axes in place of the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from data_lmdb import Batch, InputError
from range_e3.lattice import Lattice, centroid_offsets, structure_mean
from range_e3.long_range.domain import Domain

DEGENERATE = 1e-8  # Å²; variances that are closer count as equal
FASTEST_TURN = 200.0  # Å that the axes may carry atoms for each Å that one atom moves


class Frame(NamedTuple):
    """A principal axis has an arbitrary sign, so what uses one must be even in it."""

    axes: Tensor  # [structures, 3, 3] rows: a cell vector in Å, or a unit vector; greatest variance first
    coordinates: Tensor  # [atoms, 3] in cells from the origin, or in Å from the centroid


def find_frame(batch: Batch) -> Frame:
    lattice, offsets = Lattice(batch), centroid_offsets(batch)
    directions = _eigenvectors(_covariance(batch, lattice, offsets))
    rank = ((~batch.pbc).cumsum(1) - 1).clamp(min=0)
    principal = directions.take_along_dim(rank[:, :, None], dim=1) * ~batch.pbc[:, :, None]
    along_cell = lattice.dual[batch.structure] @ batch.positions[:, :, None]
    along_principal = principal[batch.structure] @ offsets[:, :, None]
    return Frame(lattice.vectors + principal, (along_cell + along_principal)[:, :, 0])


def check_frame(batch: Batch, domain: Domain | None, cutoff: float) -> None:
    """Refuse a cell or a shape unlike those of training, and axes that turn so fast that they rule the forces."""
    if domain is not None:
        domain.check_shapes(batch, cutoff)
        domain.check_cell_lengths(batch)
    variances = torch.linalg.eigvalsh(_covariance(batch, Lattice(batch), centroid_offsets(batch)).detach())
    lower, upper = variances[:, :-1], variances[:, 1:]
    turn = (lower + upper) / (batch.sizes[:, None] * (upper - lower))
    if ((upper - lower > DEGENERATE) & (turn > FASTEST_TURN)).any():
        raise InputError(
            "two of its principal moments are nearly equal. Ewald MP and Neural P3M follow the principal axes, so "
            "their forces diverge there. Use masters for nearly symmetric structures."
        )


def _covariance(batch: Batch, lattice: Lattice, offsets: Tensor) -> Tensor:  # [structures, 3, 3] Å²
    """Periodic directions get the eigenvalue -1, below every variance."""
    covariance = structure_mean((offsets[:, :, None] * offsets[:, None]).flatten(1), batch).view(-1, 3, 3)
    return covariance + lattice.open_projector() - torch.eye(3).to(covariance)


def _eigenvectors(matrix: Tensor) -> Tensor:  # [structures, 3, 3] rows, by falling eigenvalue
    """Their first derivative is exact, by perturbation theory. Between equal eigenvalues it is 0 in place of NaN."""
    values, vectors = torch.linalg.eigh(matrix.detach())
    gaps = values[:, None] - values[:, :, None]
    turn = vectors.mT @ (matrix - matrix.detach()) @ vectors / torch.where(gaps.abs() > DEGENERATE, gaps, torch.inf)
    return (vectors + vectors @ turn).mT.flip(1)
