"""Boltzmann inversion: each term gets the constants for which exp(-E / k_B T) is the distribution in the data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from ase.units import kB
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from torch import Tensor

from data_lmdb import Batch, InputError, Structure, collate, find_pairs
from data_lmdb.errors import located
from data_lmdb.species import is_bead, symbol_of
from data_lmdb.topology import Topology
from range_e3.physics.priors.coordinates import angle_cosines, bond_lengths, dihedral_waves, unbonded
from range_e3.physics.priors.terms import (
    ANGLES,
    BONDS,
    DIHEDRAL_ORDERS,
    DIHEDRALS,
    Molecule,
    Priors,
    TermLayout,
    angles_of,
    dihedrals_of,
)

SAMPLE = 5000  # structures of each molecule, at most
BEADS_PER_BATCH = 20_000  # bounds the memory of the neighbour search
CLOSEST_SHARE = 0.001  # of the pairs within the cutoff lie below σ
LEAST_SPREAD = 1e-4  # a bond (Å) or a cosine with a smaller standard deviation was constrained
RIDGE = 1e-3  # on a dihedral's coefficients in k_B T, which would grow without bound where an angle is never seen
GRID_POINTS = 360  # for the integral over a dihedral

Term = tuple[int, ...]
"""The beads of a bond, an angle or a dihedral, as indices in their molecule."""
Types = tuple[int, ...]
"""The numbers of some beads. Terms between the same types share their constants."""


class _Occurrences(NamedTuple):
    """Of one molecule in the training data."""

    numbers: Types
    topology_key: tuple[str, ...]
    indices: list[int]


@dataclass
class PriorFit:
    """Sees every training structure in `add`, and then measures a sample of each molecule in `solve`."""

    molecules: dict[str, _Occurrences] = field(default_factory=dict)  # by their numbers as text, which JSON can hold
    has_elements: bool = False

    def add(self, index: int, structure: Structure) -> None:
        """Note the molecule of `structure`, which stands at `index` in the training data."""
        beads = is_bead(structure.numbers)
        if not beads.all():
            self.has_elements = True
        if beads.any():
            self._note(_Occurrences(tuple(structure.numbers.tolist()), Topology.key(structure.metadata), [index]))
        self._refuse_a_mixture()

    def merge(self, other: "PriorFit") -> None:
        """Note the molecules that an `other` fit has seen, further on in the training data."""
        self.has_elements = self.has_elements or other.has_elements
        for found in other.molecules.values():
            with located(f"Structure {found.indices[0]} of the training set"):
                self._note(found)
        self._refuse_a_mixture()

    def solve(
        self,
        data: Sequence[Structure],  # the training data, to which the indices of `add` refer
        elements: Sequence[int],  # of the model, in its order
        cutoff: float,  # Å
    ) -> Priors | None:
        """The fitted priors, or None if the data holds no beads."""
        if not self.molecules:
            return None
        topologies = {
            found.numbers: Topology.from_key(found.topology_key, len(found.numbers))
            for found in self.molecules.values()
        }
        thermal_energy = kB * _common_temperature(topologies.values())

        measured = _Measurements(cutoff)
        for found in self.molecules.values():
            stride = ceil(len(found.indices) / SAMPLE)
            sample = [data[index] for index in found.indices[::stride]]
            measured.add(sample, topologies[found.numbers].bonds)

        constants = measured.bonded_constants(thermal_energy)
        molecules = [_fitted_molecule(numbers, topology, constants) for numbers, topology in topologies.items()]
        return Priors(molecules=molecules, diameters=measured.diameters(elements), thermal_energy=thermal_energy)

    def _note(self, found: _Occurrences) -> None:
        known = self.molecules.setdefault(str(found.numbers), found._replace(indices=[]))
        if found.topology_key != known.topology_key:
            raise InputError("an earlier structure has the same bead types, but other bonds, masses or temperature.")
        known.indices.extend(found.indices)

    def _refuse_a_mixture(self) -> None:
        if self.molecules and self.has_elements:
            raise InputError("the training data mixes beads and elements. Train a model for each.")


class _Measurements:
    """The internal coordinates of all molecules, pooled by the types of their beads."""

    def __init__(self, cutoff: float) -> None:
        self.cutoff = cutoff
        self.bonded: dict[Types, list[np.ndarray]] = defaultdict(list)  # lengths, cosines or waves
        self.unbonded: dict[Types, list[np.ndarray]] = defaultdict(list)  # distances within the cutoff

    def add(self, sample: Sequence[Structure], bonds: Sequence[Term]) -> None:
        """Measure `sample`, whose structures are all one molecule with these `bonds`."""
        angles = angles_of(bonds)
        dihedrals = dihedrals_of(bonds)
        batch_size = max(1, BEADS_PER_BATCH // len(sample[0].numbers))
        for start in range(0, len(sample), batch_size):
            batch = collate(sample[start : start + batch_size])
            self._add_bonded(batch, bonds, BONDS, bond_lengths)
            self._add_bonded(batch, angles, ANGLES, angle_cosines)
            self._add_bonded(batch, dihedrals, DIHEDRALS, dihedral_waves)
            self._add_unbonded(batch, bonds, angles)

    def bonded_constants(self, thermal_energy: float) -> dict[Types, list[float]]:
        constants = {}
        for types, parts in self.bonded.items():
            values = np.concatenate(parts)
            if len(types) == DIHEDRALS.beads:
                constants[types] = _fit_fourier(values, thermal_energy)
            else:
                constants[types] = _fit_harmonic(types, values, thermal_energy)
        return constants

    def diameters(self, elements: Sequence[int]) -> list[list[float]]:
        """σ for each two `elements`. Types that never meet get the smallest."""
        closest = {
            types: float(np.quantile(np.concatenate(parts), CLOSEST_SHARE)) for types, parts in self.unbonded.items()
        }
        smallest = min(closest.values(), default=self.cutoff / 2)
        rows = []
        for first in elements:
            rows.append([closest.get(_either_way((first, second)), smallest) for second in elements])
        return rows

    def _add_bonded(
        self, batch: Batch, terms: Sequence[Term], layout: TermLayout, measure: Callable[[Batch, Tensor], Tensor]
    ) -> None:
        numbers = batch.numbers[: batch.sizes[0]].tolist()
        values = measure(batch, _in_every_structure(batch, terms, layout))
        by_term = values.unflatten(0, (len(terms), len(batch)))
        for term, term_values in zip(terms, by_term, strict=True):
            self.bonded[_types_of(term, numbers)].append(term_values.numpy())

    def _add_unbonded(self, batch: Batch, bonds: Sequence[Term], angles: Sequence[Term]) -> None:
        pairs = find_pairs(batch, self.cutoff, reach=np.inf)
        batch_bonds = _in_every_structure(batch, bonds, BONDS)
        batch_angles = _in_every_structure(batch, angles, ANGLES)
        repels = unbonded(pairs.first, pairs.second, batch_bonds, batch_angles, atoms=len(batch.numbers))

        distances = pairs.vectors(batch).norm(dim=1)[repels]
        ends = torch.stack([pairs.first, pairs.second], dim=1)[repels]
        pair_types = batch.numbers[ends].sort(dim=1).values
        for types in pair_types.unique(dim=0):
            has_types = (pair_types == types).all(dim=1)
            self.unbonded[tuple(types.tolist())].append(distances[has_types].numpy())


def _common_temperature(topologies: Iterable[Topology]) -> float:
    temperatures = sorted({topology.temperature for topology in topologies})
    if len(temperatures) > 1:
        raise InputError(f"The beads were sampled at {temperatures} K, but a free energy holds for one temperature.")
    return temperatures[0]


def _either_way(types: Types) -> Types:
    """The same for a chain and its reverse."""
    return min(types, types[::-1])


def _types_of(term: Term, numbers: Sequence[int]) -> Types:
    return _either_way(tuple(numbers[bead] for bead in term))


def _in_every_structure(batch: Batch, terms: Sequence[Term], layout: TermLayout) -> Tensor:
    """[beads of a term, terms × structures]: the indices of a molecule's `terms` in a batch of that molecule."""
    in_molecule = torch.tensor(terms, dtype=torch.long).view(-1, layout.beads).T
    starts = batch.sizes.cumsum(0) - batch.sizes
    return (in_molecule[:, :, None] + starts).flatten(1)


def _fitted_molecule(numbers: Types, topology: Topology, constants: dict[Types, list[float]]) -> Molecule:
    def rows(terms: Sequence[Term]) -> list[list[float]]:
        return [[*term, *constants[_types_of(term, numbers)]] for term in terms]

    return Molecule(
        numbers=numbers,
        masses=topology.masses,
        bonds=rows(topology.bonds),
        angles=rows(angles_of(topology.bonds)),
        dihedrals=rows(dihedrals_of(topology.bonds)),
    )


def _fit_harmonic(types: Types, values: np.ndarray, thermal_energy: float) -> list[float]:
    """x0 and k of k (x - x0)², whose Boltzmann distribution has the mean x0 and the variance k_B T / 2k."""
    if not values.std() > LEAST_SPREAD:
        name = "-".join(map(symbol_of, types))
        raise InputError(
            f"The term {name} does not vary in the training data, so its stiffness cannot be fitted. "
            "Give more frames, or map constrained atoms to one bead."
        )
    rest_value = values.mean()
    stiffness = thermal_energy / (2 * values.var())
    return [float(rest_value), float(stiffness)]


def _fit_fourier(waves: np.ndarray, thermal_energy: float) -> list[float]:  # [frames, 2 × orders]
    """The series whose Boltzmann distribution makes the data most likely.

    With w(φ) = (cos φ, sin φ, cos 2φ, ...), its coefficients s in units of k_B T minimise

        s · <w>_data + ln Σ_φ exp(-s · w(φ)) + RIDGE |s|².
    """
    grid = np.linspace(-np.pi, np.pi, GRID_POINTS, endpoint=False)
    phases = np.outer(grid, np.arange(1, DIHEDRAL_ORDERS + 1))
    grid_waves = np.stack([np.cos(phases), np.sin(phases)], axis=2).reshape(GRID_POINTS, DIHEDRALS.constants)
    data_mean = waves.mean(0)

    def cost_and_gradient(series: np.ndarray) -> tuple[float, np.ndarray]:
        log_weights = -grid_waves @ series
        boltzmann_mean = softmax(log_weights) @ grid_waves
        cost = series @ data_mean + logsumexp(log_weights) + RIDGE * series @ series
        gradient = data_mean - boltzmann_mean + 2 * RIDGE * series
        return cost, gradient

    best = minimize(cost_and_gradient, np.zeros_like(data_mean), jac=True).x
    return (thermal_energy * best).tolist()
