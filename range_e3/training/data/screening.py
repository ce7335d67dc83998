"""Tell labels that are far from all others, so that they stay out of what is fitted before training."""

from collections.abc import Sequence

import numpy as np

from data_lmdb import Structure
from range_e3.training.data.energy_fit import energy_terms

SAMPLE = 2000  # structures
USUAL_SHARE = 0.9  # of the structures; the largest value among them counts as usual
FAR_FORCES, FAR_ENERGY = 5.0, 10.0  # times the usual
# Symmetric crystals have no forces, and a few structures can be fitted exactly. That makes nothing else wrong.
LEAST_USUAL_FORCES = 0.2  # eV/Å
LEAST_USUAL_ENERGY = 0.02  # eV/atom
MOST_LEVERAGE = 0.4  # beyond it, fewer than three structures of the sample vouch for a composition
REWEIGHTINGS = 50


def evenly_spaced(data: Sequence[Structure], most: int) -> list[Structure]:
    """At most so many of the structures, from the first to the last."""
    return [data[int(index)] for index in np.linspace(0, len(data) - 1, min(len(data), most))]


def usual(values: np.ndarray) -> float:  # [structures]
    """The largest that is left without the upper tenth. At least one is left out, unless it is the only one."""
    return float(np.quantile(values, USUAL_SHARE, method="lower")) if len(values) else 0.0


def force_rms(structure: Structure) -> float:
    """Of the components of its label, in eV/Å."""
    assert structure.forces is not None
    return float(np.linalg.norm(structure.forces)) / structure.forces.size**0.5


class Screen:
    """What is usual among the labels of `data`, by a sample. A few wrong labels do not change that."""

    def __init__(self, data: Sequence[Structure]) -> None:
        sample = evenly_spaced(data, SAMPLE)
        sizes = np.array([force_rms(structure) for structure in sample if structure.weight_of("forces") > 0])
        self.usual_forces = max(usual(sizes), LEAST_USUAL_FORCES) if len(sizes) else np.inf
        with_energy = [structure for structure in sample if structure.weight_of("energy") > 0]
        self.energies = _EnergyScreen(with_energy) if with_energy else None

    def has_far_forces(self, structure: Structure) -> bool:
        """For one that has forces."""
        return force_rms(structure) > FAR_FORCES * self.usual_forces

    def has_far_energy(self, structure: Structure) -> bool:
        """For one that has an energy. A composition that the sample hardly knows gets the benefit of the doubt."""
        return self.energies is not None and self.energies.is_far(structure)


class _EnergyScreen:
    """A fit of the energies per atom by least absolute deviations, which passes through the bulk of the `sample`."""

    def __init__(self, sample: Sequence[Structure]) -> None:
        self.elements = sorted({number for structure in sample for number in structure.numbers.tolist()})
        terms = np.array([energy_terms(structure, self.elements) for structure in sample])  # [structures, terms]
        energies = np.array([_per_atom(structure) for structure in sample])
        self.coefficients = least_absolute_fit(terms, energies)
        self.limit = FAR_ENERGY * max(usual(abs(energies - terms @ self.coefficients)), LEAST_USUAL_ENERGY)
        # The small shift gives a huge leverage to any direction that the sample lacks.
        self.covariance = np.linalg.inv(terms.T @ terms + 1e-9 * np.eye(terms.shape[1]))

    def is_far(self, structure: Structure) -> bool:
        terms = energy_terms(structure, self.elements)
        if abs(_per_atom(structure) - terms @ self.coefficients) <= self.limit:
            return False
        has_known_elements = np.isin(structure.numbers, self.elements).all()
        return bool(has_known_elements and terms @ self.covariance @ terms <= MOST_LEVERAGE)


def least_absolute_fit(terms: np.ndarray, values: np.ndarray) -> np.ndarray:  # [rows, terms], [rows] → [terms]
    """The c of minimum norm that minimises Σ |values - terms c|, by iteratively reweighted least squares."""
    row_weights = np.ones(len(values))
    for _ in range(REWEIGHTINGS):
        coefficients, *_ = np.linalg.lstsq(terms * row_weights[:, None], values * row_weights, rcond=1e-10)
        row_weights = np.maximum(abs(values - terms @ coefficients), 1e-3) ** -0.5  # below 1 meV, it is a square
    return coefficients


def _per_atom(structure: Structure) -> float:
    assert structure.energy is not None
    return structure.energy / len(structure.numbers)
