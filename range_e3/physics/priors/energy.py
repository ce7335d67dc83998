"""Harmonic bonds and angles, dihedrals, and a repulsion between the beads that share no bond or angle."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones import Edges
from backbones.layers.geometry import envelope
from data_lmdb import Batch
from range_e3.physics.priors.coordinates import angle_cosines, bond_lengths, dihedral_waves, unbonded
from range_e3.physics.priors.terms import ANGLES, BONDS, DIHEDRALS, Molecule, Priors, TermLayout

REPULSION_EXPONENT = 6
ENVELOPE_POWER = 6


class _Copies(NamedTuple):
    """Where a molecule occurs in a batch."""

    molecule: Molecule
    starts: list[int]  # the index of each copy's first bead


class _Terms(NamedTuple):
    """All bonds, all angles or all dihedrals of a batch."""

    beads: Tensor  # [beads of a term, terms] indices in the batch
    constants: Tensor  # [constants of a term, terms]


def prior_energy(
    priors: Priors,
    batch: Batch,
    species: Tensor,  # [atoms] each bead's place among the model's elements
    edges: Edges,  # each pair once
    cutoff: float,  # Å, of the edges
) -> Tensor:  # [atoms] eV
    """The sum below, with each term given to one of its beads. The envelope f falls to zero at the cutoff.

    E = Σ_bonds k (r - r0)² + Σ_angles k (cos θ - c0)² + Σ_dihedrals Σ_n (a_n cos nφ + b_n sin nφ)
        + Σ_unbonded k_B T (σ / r)⁶ f(r / cutoff)
    """
    copies = _find_copies(priors, batch)
    bonds = _gather_terms(BONDS, copies, batch)
    angles = _gather_terms(ANGLES, copies, batch)
    dihedrals = _gather_terms(DIHEDRALS, copies, batch)

    stretching = _harmonic(bond_lengths(batch, bonds.beads), bonds.constants)
    bending = _harmonic(angle_cosines(batch, angles.beads), angles.constants)
    torsion = (dihedrals.constants * dihedral_waves(batch, dihedrals.beads).T).sum(0)
    repels = unbonded(edges.first, edges.second, bonds.beads, angles.beads, atoms=len(species))
    repulsion = torch.where(repels, _repulsion(priors, species, edges, cutoff), 0.0)

    energies = torch.cat([stretching, bending, torsion, repulsion])
    owners = torch.cat([bonds.beads[0], angles.beads[1], dihedrals.beads[1], edges.first])
    return energies.new_zeros(len(species)).index_add(0, owners, energies)


def _harmonic(values: Tensor, constants: Tensor) -> Tensor:  # [terms], [2, terms] → [terms]
    rest_value, stiffness = constants
    return stiffness * (values - rest_value) ** 2


def _repulsion(priors: Priors, species: Tensor, edges: Edges, cutoff: float) -> Tensor:  # [pairs] eV
    distance = edges.vectors.double().norm(dim=1)
    diameter = distance.new_tensor(priors.diameters)[species[edges.first], species[edges.second]]
    fade = envelope(torch.relu(1 - distance / cutoff), ENVELOPE_POWER)
    return priors.thermal_energy * (diameter / distance) ** REPULSION_EXPONENT * fade


def _find_copies(priors: Priors, batch: Batch) -> list[_Copies]:
    numbers = batch.numbers.tolist()
    by_identity: dict[int, _Copies] = {}  # a molecule holds lists, and so has no hash
    first = 0
    for size in batch.sizes.tolist():
        match = priors.match(numbers[first : first + size])
        copies = by_identity.setdefault(id(match.molecule), _Copies(match.molecule, starts=[]))
        copies.starts.extend(match.starts(first))
        first += size
    return list(by_identity.values())


def _gather_terms(layout: TermLayout, copies: list[_Copies], batch: Batch) -> _Terms:
    rows = np.concatenate([molecule.rows(layout, starts) for molecule, starts in copies])
    columns = batch.positions.new_tensor(rows.T)  # indices and constants go to the device in one copy
    return _Terms(beads=columns[: layout.beads].long(), constants=columns[layout.beads :])
