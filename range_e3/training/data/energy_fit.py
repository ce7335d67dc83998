"""The energies of the elements, of charge and of spin that explain the training energies best."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from data_lmdb import Structure

ROWS_BEFORE_QR = 4096
SINGULAR = 1e-10  # of the largest singular value of the counts; a smaller one is rounding
STATE_TERMS = 3  # q, q² and multiplicity - 1
# The columns of a row. Atomic number z is counted in column FIRST_COUNT + z.
STATES, ENERGY, FIRST_COUNT = slice(0, 3), 3, 4


def energy_terms(structure: Structure, elements: Sequence[int]) -> np.ndarray:  # [elements + 3]
    """What the fit's coefficients multiply: the count of each of the `elements` and then the states, all per atom."""
    counts = np.bincount(structure.numbers, minlength=max(elements) + 1)[list(elements)]
    return np.concatenate([counts, _states(structure)]) / len(structure.numbers)


def _states(structure: Structure) -> list[float]:
    return [structure.charge, structure.charge**2, structure.spin - 1]


class FittedEnergies(NamedTuple):
    """The solution."""

    elements: np.ndarray  # [elements] eV, beyond the energies that were known
    states: np.ndarray  # [3] eV
    residual: float  # RMS of what is left, eV/atom


@dataclass
class EnergyFit:
    """Least squares of E / N = (Σ_z n_z e_z + a q + b q² + c (multiplicity - 1)) / N.

    The rows are compressed by QR as they come. Normal equations would cost total energies half of their digits.
    """

    rows: list[list[float]] = field(default_factory=lambda: [[0.0] * FIRST_COUNT])
    structures: int = 0

    def add(self, structure: Structure) -> None:
        """One that has an energy."""
        row = np.concatenate([np.array([*_states(structure), structure.energy]), np.bincount(structure.numbers)])
        self.merge(EnergyFit(rows=[(row / len(structure.numbers)).tolist()], structures=1))

    def merge(self, other: "EnergyFit") -> None:
        """Add the structures that an `other` fit has seen."""
        self.rows += other.rows
        self.structures += other.structures
        if len(self.rows) >= ROWS_BEFORE_QR:
            self.rows = [row.tolist() for row in np.linalg.qr(self._matrix(), mode="r")]

    def solve(self, elements: Sequence[int], known: np.ndarray, states_used: Sequence[bool]) -> FittedEnergies:
        """The solution of minimum norm, with the states taking only what composition cannot explain."""
        rows, counts = self._matrix(), self._counts(elements)
        states = np.where(states_used, rows[:, STATES], 0.0)
        energies = rows[:, ENERGY] - counts @ known
        inverse = np.linalg.pinv(counts, rcond=SINGULAR)

        def unexplained(columns: np.ndarray) -> np.ndarray:
            return columns - counts @ (inverse @ columns)

        free_states = unexplained(states)
        is_rounding = np.linalg.norm(free_states, axis=0) <= 1e-8 * np.linalg.norm(states, axis=0)
        free_states[:, is_rounding] = 0
        state_energies = np.linalg.pinv(free_states, rcond=1e-8) @ unexplained(energies)

        energies = energies - states @ state_energies
        residual = np.linalg.norm(unexplained(energies)) / max(self.structures, 1) ** 0.5
        return FittedEnergies(inverse @ energies, state_energies, float(residual))

    def determined_part(self, elements: Sequence[int], energies: np.ndarray) -> np.ndarray:  # [elements] both
        """The energies of least norm that give each composition of the fit the same total as these `energies`."""
        counts = self._counts(elements)
        return np.linalg.pinv(counts, rcond=SINGULAR) @ (counts @ energies)

    def _counts(self, elements: Sequence[int]) -> np.ndarray:  # [rows, elements]
        rows = self._matrix(least_columns=FIRST_COUNT + max(elements) + 1)
        return rows[:, FIRST_COUNT:][:, elements]

    def _matrix(self, least_columns: int = 0) -> np.ndarray:
        matrix = np.zeros((len(self.rows), max(least_columns, *map(len, self.rows))))
        for padded, row in zip(matrix, self.rows, strict=True):
            padded[: len(row)] = row
        return matrix
