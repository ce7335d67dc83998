"""Boltzmann inversion: a harmonic term k (x - x0)² at temperature T has the mean x0 and the variance k_B T / 2k."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from ase.units import kB
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from data_lmdb import InputError, Structure, collate, find_pairs
from data_lmdb.species import is_bead, symbol_of
from data_lmdb.topology import Topology
from range_e3.physics.priors.energy import angle_cosines, bond_lengths, dihedral_waves, unbonded
from range_e3.physics.priors.terms import DIHEDRAL_ORDERS, Molecule, Priors, angles_of, dihedrals_of

SAMPLE = 5000  # structures of each molecule
CLOSEST_SHARE = 0.001  # of the pairs within the cutoff lie below σ
RIDGE = 1e-3  # on a dihedral's coefficients in k_B T, which would grow without bound where an angle is never seen

Term = tuple[int, ...]


class PriorFit:
    """Sees every training structure, and then measures a sample of each molecule."""

    def __init__(self) -> None:
        self.molecules: dict[Term, tuple[tuple[str, ...], list[int]]] = {}  # its topology's key, and where it occurs
        self.has_elements = False

    def add(self, index: int, structure: Structure) -> None:
        beads = is_bead(structure.numbers)
        self.has_elements |= not beads.all()
        if beads.any():
            key = Topology.key(structure.metadata)
            known, indices = self.molecules.setdefault(tuple(structure.numbers.tolist()), (key, []))
            if key != known:
                raise InputError(
                    "an earlier structure has the same bead types, but other bonds, masses or temperature."
                )
            indices.append(index)
        if self.molecules and self.has_elements:
            raise InputError("the training data mixes beads and elements. Train a model for each.")

    def solve(self, data: Sequence[Structure], elements: Sequence[int], cutoff: float) -> Priors | None:
        """Terms between the same types share their constants, in all molecules."""
        if not self.molecules:
            return None
        topologies = {numbers: Topology.from_key(key, len(numbers)) for numbers, (key, _) in self.molecules.items()}
        if len(temperatures := sorted({topology.temperature for topology in topologies.values()})) > 1:
            raise InputError(
                f"The beads were sampled at {temperatures} K, but a free energy holds for one temperature."
            )
        thermal_energy = kB * temperatures[0]
        bonded: dict[Term, list[np.ndarray]] = defaultdict(list)
        free: dict[Term, list[np.ndarray]] = defaultdict(list)
        for numbers, (_, indices) in self.molecules.items():
            sample = [data[index] for index in indices[:: -(-len(indices) // SAMPLE)]]
            _measure(sample, topologies[numbers].bonds, cutoff, bonded, free)

        constants = {
            kind: (_fourier if len(kind) == 4 else _harmonic)(kind, np.concatenate(parts), thermal_energy)
            for kind, parts in bonded.items()
        }
        molecules = [
            Molecule(
                numbers=numbers,
                masses=masses,
                bonds=[[*term, *constants[_kind(numbers, term)]] for term in bonds],
                angles=[[*term, *constants[_kind(numbers, term)]] for term in angles_of(bonds)],
                dihedrals=[[*term, *constants[_kind(numbers, term)]] for term in dihedrals_of(bonds)],
            )
            for numbers, (bonds, masses, _) in topologies.items()
        ]
        closest = {kind: float(np.quantile(np.concatenate(parts), CLOSEST_SHARE)) for kind, parts in free.items()}
        unseen = min(closest.values(), default=cutoff / 2)
        diameters = [[closest.get((min(a, b), max(a, b)), unseen) for b in elements] for a in elements]
        return Priors(molecules=molecules, diameters=diameters, thermal_energy=thermal_energy)


def _kind(numbers: Sequence[int], term: Sequence[int]) -> Term:
    types = tuple(int(numbers[bead]) for bead in term)
    return min(types, types[::-1])


def _measure(
    sample: Sequence[Structure],
    bonds: Sequence[Term],
    cutoff: float,
    bonded: dict[Term, list[np.ndarray]],  # gets the lengths, cosines or waves of each kind of term
    free: dict[Term, list[np.ndarray]],  # gets the distances of each kind of unbonded pair
) -> None:
    numbers = sample[0].numbers.tolist()
    measures = (
        (bonds, 2, bond_lengths),
        (angles_of(bonds), 3, angle_cosines),
        (dihedrals_of(bonds), 4, dihedral_waves),
    )
    per_batch = max(1, 20_000 // len(numbers))
    for start in range(0, len(sample), per_batch):
        batch = collate(sample[start : start + per_batch])
        firsts, indices = torch.arange(len(batch)) * len(numbers), []
        for terms, beads, measure in measures:
            indices.append((torch.tensor(terms, dtype=torch.long).view(-1, beads).T[:, :, None] + firsts).flatten(1))
            for term, values in zip(
                terms, measure(batch, indices[-1]).unflatten(0, (len(terms), len(batch))), strict=True
            ):
                bonded[_kind(numbers, term)].append(values.numpy())
        pairs = find_pairs(batch, cutoff, reach=np.inf)
        chosen = unbonded(pairs.first, pairs.second, indices[0], indices[1], len(batch.numbers))
        kinds = batch.numbers[torch.stack([pairs.first, pairs.second], dim=1)[chosen]].sort(1).values
        distances = pairs.vectors(batch).norm(dim=1)[chosen]
        for kind in kinds.unique(dim=0):
            free[tuple(kind.tolist())].append(distances[(kinds == kind).all(1)].numpy())


def _harmonic(kind: Term, values: np.ndarray, thermal_energy: float) -> list[float]:
    if not values.std() > 1e-4:
        raise InputError(
            f"The term {'-'.join(map(symbol_of, kind))} does not vary in the training data, so its stiffness cannot be "
            "fitted. Give more frames, or map constrained atoms to one bead."
        )
    return [float(values.mean()), float(thermal_energy / (2 * values.var()))]


def _fourier(kind: Term, waves: np.ndarray, thermal_energy: float) -> list[float]:  # [frames, 2 × orders]
    """The series whose Boltzmann distribution makes the data most likely."""
    angles = np.outer(np.linspace(-np.pi, np.pi, 360, endpoint=False), np.arange(1, DIHEDRAL_ORDERS + 1))
    grid, seen = np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(angles), -1), waves.mean(0)

    def cost(series: np.ndarray) -> tuple[float, np.ndarray]:
        value = series @ seen + logsumexp(-grid @ series) + RIDGE * series @ series
        return value, seen - softmax(-grid @ series) @ grid + 2 * RIDGE * series

    return (thermal_energy * minimize(cost, np.zeros_like(seen), jac=True).x).tolist()
