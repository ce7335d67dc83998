"""Harmonic bonds and angles, dihedrals, and a repulsion between the beads that share no bond or angle."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from backbones import Edges
from backbones.layers.geometry import envelope
from data_lmdb import Batch
from range_e3.lattice import Lattice
from range_e3.physics.priors.terms import DIHEDRAL_ORDERS, Molecule, Priors

STRAIGHT = 0.01  # sin² of the angle at which a dihedral fades, since three beads in a line have none


def prior_energy(priors: Priors, batch: Batch, species: Tensor, edges: Edges, cutoff: float) -> Tensor:  # [atoms] eV
    starts = _first_beads(priors, batch)
    bonds, (r0, k_bond) = _terms([(molecule.bonds, first) for molecule, first in starts], 2, 2, batch)
    angles, (c0, k_angle) = _terms([(molecule.angles, first) for molecule, first in starts], 3, 2, batch)
    tables = [(molecule.dihedrals, first) for molecule, first in starts]
    dihedrals, coefficients = _terms(tables, 4, 2 * DIHEDRAL_ORDERS, batch)
    torsions = (coefficients * dihedral_waves(batch, dihedrals).T).sum(0)
    lengths, cosines = bond_lengths(batch, bonds), angle_cosines(batch, angles)

    free = unbonded(edges.first, edges.second, bonds, angles, len(species))
    distance = edges.vectors.double().norm(dim=1)
    diameter = distance.new_tensor(priors.diameters)[species[edges.first], species[edges.second]]
    repulsion = priors.thermal_energy * (diameter / distance) ** 6 * envelope(torch.relu(1 - distance / cutoff), 6)

    energies = torch.cat([k_bond * (lengths - r0) ** 2, k_angle * (cosines - c0) ** 2, torsions, repulsion * free])
    return energies.new_zeros(len(species)).index_add(
        0, torch.cat([bonds[0], angles[1], dihedrals[1], edges.first]), energies
    )


def bond_lengths(batch: Batch, bonds: Tensor) -> Tensor:  # [2, bonds] → [bonds]
    return _shortest(batch, bonds[0], bonds[1]).norm(dim=1)


def angle_cosines(batch: Batch, angles: Tensor) -> Tensor:  # [3, angles] → [angles]
    left, right = _shortest(batch, angles[1], angles[0]), _shortest(batch, angles[1], angles[2])
    return (left * right).sum(1) / (left.norm(dim=1) * right.norm(dim=1))


def dihedral_waves(batch: Batch, dihedrals: Tensor) -> Tensor:  # [4, dihedrals] → [dihedrals, 2 × orders]
    """cos nφ and sin nφ. The sines alone tell a molecule from its mirror image, which no backbone does."""
    a, b, c = normalize(_shortest(batch, dihedrals[:3].flatten(), dihedrals[1:].flatten())).view(3, -1, 3)
    left, right = torch.linalg.cross(a, b), torch.linalg.cross(b, c)
    scale = (((left * left).sum(1) + STRAIGHT) * ((right * right).sum(1) + STRAIGHT)).rsqrt()
    waves = [(left * right).sum(1) * scale, (a * right).sum(1) * scale]
    for _ in range(DIHEDRAL_ORDERS - 1):
        waves += [waves[-2] * waves[0] - waves[-1] * waves[1], waves[-1] * waves[0] + waves[-2] * waves[1]]
    return torch.stack(waves, dim=1)


def unbonded(first: Tensor, second: Tensor, bonds: Tensor, angles: Tensor, atoms: int) -> Tensor:  # [pairs]
    """Whether a pair is neither a bond nor the ends of an angle. Both of those list their lower bead first."""
    excluded = torch.cat([bonds[0] * atoms + bonds[1], angles[0] * atoms + angles[2]])
    return ~torch.isin(torch.minimum(first, second) * atoms + torch.maximum(first, second), excluded)


def _shortest(batch: Batch, start: Tensor, end: Tensor) -> Tensor:  # [terms, 3]
    """To the nearest image, so that a molecule may be wrapped."""
    vectors = batch.positions.index_select(0, end) - batch.positions.index_select(0, start)
    if not batch.pbc.any():
        return vectors
    lattice, structure = Lattice(batch), batch.structure[start]
    cells = (lattice.dual[structure] @ vectors[:, :, None]).detach().round()
    return vectors - (cells * lattice.vectors[structure]).sum(1)


def _first_beads(priors: Priors, batch: Batch) -> list[tuple[Molecule, list[int]]]:
    """Where each copy of each molecule starts."""
    numbers, start = batch.numbers.tolist(), 0
    found: dict[int, tuple[Molecule, list[int]]] = {}
    for size in batch.sizes.tolist():
        molecule, _ = priors.match(numbers[start : start + size])
        found.setdefault(id(molecule), (molecule, []))[1].extend(range(start, start + size, len(molecule.numbers)))
        start += size
    return list(found.values())


def _terms(
    tables: Sequence[tuple[Sequence[Sequence[float]], list[int]]], beads: int, constants: int, batch: Batch
) -> tuple[Tensor, Tensor]:  # [beads, terms] indices in the batch; [constants, terms]
    moves = np.arange(beads + constants) < beads
    rows = [np.reshape(table, (-1, beads + constants)) + np.outer(first, moves)[:, None] for table, first in tables]
    columns = batch.positions.new_tensor(np.concatenate([part.reshape(-1, beads + constants) for part in rows]).T)
    return columns[:beads].long(), columns[beads:]
