"""The internal coordinates of beads, on which the priors are both fitted and evaluated."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from data_lmdb import Batch
from range_e3.lattice import Lattice
from range_e3.physics.priors.terms import DIHEDRAL_ORDERS

STRAIGHT = 0.01  # sin² of the angle at which a dihedral fades, since three beads in a line have none


def bond_lengths(
    batch: Batch,
    bonds: Tensor,  # [2, bonds] indices in the batch
) -> Tensor:  # [bonds] Å
    """r, to the nearest image."""
    first, second = bonds
    return _shortest_vectors(batch, first, second).norm(dim=1)


def angle_cosines(
    batch: Batch,
    angles: Tensor,  # [3, angles] indices in the batch
) -> Tensor:  # [angles]
    """cos θ, with θ at the second bead."""
    first, middle, last = angles
    left = _shortest_vectors(batch, middle, first)
    right = _shortest_vectors(batch, middle, last)
    return (left * right).sum(1) / (left.norm(dim=1) * right.norm(dim=1))


def dihedral_waves(
    batch: Batch,
    dihedrals: Tensor,  # [4, dihedrals] indices in the batch
) -> Tensor:  # [dihedrals, 2 × orders]
    """cos nφ and sin nφ for each order n in turn. The sines alone tell a molecule from its mirror image.

    With a, b and c the unit vectors along the three bonds, these are the real and imaginary parts of zⁿ, where

        z = [(a × b) · (b × c) + i a · (b × c)] / √((|a × b|² + STRAIGHT) (|b × c|² + STRAIGHT)).

    This is exp(iφ), but for a factor that falls smoothly to zero as either angle straightens.
    """
    bond_vectors = _shortest_vectors(batch, start=dihedrals[:-1].flatten(), end=dihedrals[1:].flatten())
    a, b, c = normalize(bond_vectors).view(3, -1, 3)
    left_normal = torch.linalg.cross(a, b)
    right_normal = torch.linalg.cross(b, c)

    left_square = (left_normal * left_normal).sum(1) + STRAIGHT
    right_square = (right_normal * right_normal).sum(1) + STRAIGHT
    scale = (left_square * right_square).rsqrt()
    cos_1 = (left_normal * right_normal).sum(1) * scale
    sin_1 = (a * right_normal).sum(1) * scale

    cos_n, sin_n = cos_1, sin_1
    waves = [cos_n, sin_n]
    for _ in range(1, DIHEDRAL_ORDERS):
        cos_n, sin_n = cos_n * cos_1 - sin_n * sin_1, sin_n * cos_1 + cos_n * sin_1  # zⁿ⁺¹ = zⁿ z
        waves += [cos_n, sin_n]
    return torch.stack(waves, dim=1)


def unbonded(
    first: Tensor,  # [pairs]
    second: Tensor,  # [pairs]
    bonds: Tensor,  # [2, bonds] the lower bead first
    angles: Tensor,  # [3, angles] the lower end first
    atoms: int,  # in the batch
) -> Tensor:  # [pairs]
    """Whether a pair is neither a bond nor the ends of an angle."""

    def pair_code(lower: Tensor, higher: Tensor) -> Tensor:
        return lower * atoms + higher

    excluded = torch.cat([pair_code(bonds[0], bonds[-1]), pair_code(angles[0], angles[-1])])
    pairs = pair_code(torch.minimum(first, second), torch.maximum(first, second))
    return ~torch.isin(pairs, excluded)


def _shortest_vectors(batch: Batch, start: Tensor, end: Tensor) -> Tensor:  # [terms, 3]
    """To the nearest image, so that a molecule may be wrapped."""
    vectors = batch.positions.index_select(0, end) - batch.positions.index_select(0, start)
    if not batch.pbc.any():
        return vectors
    lattice = Lattice(batch)
    structure = batch.structure[start]
    fractional = lattice.dual[structure] @ vectors[:, :, None]
    whole_cells = fractional.detach().round()
    return vectors - (whole_cells * lattice.vectors[structure]).sum(1)
