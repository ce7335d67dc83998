"""One pass over the training data, in memory that does not grow with it, gives a model's `Calibration`."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from data_lmdb import InputError, Structure, Summary, collate, find_pairs
from data_lmdb.errors import located
from data_lmdb.species import number_of
from range_e3.long_range.domain import DomainSurvey
from range_e3.model.calibration import Calibration
from range_e3.physics.priors import PriorFit

NEIGHBOUR_SAMPLE = 200  # structures; the mean only sets a scale
ROWS_BEFORE_QR = 4096
# The columns of a row of the energy fit. Atomic number z is counted in column FIRST_COUNT + z.
STATES, ENERGY, FIRST_COUNT = slice(0, 3), 3, 4


class Survey:
    """What is known of `data` after one pass. `check(index, structure)` may refuse a structure before it counts."""

    def __init__(
        self, data: Sequence[Structure], cutoff: float, check: Callable[[int, Structure], None] | None = None
    ) -> None:
        self.data = data
        self.cutoff = cutoff
        self.summary = Summary()
        self.energies = _EnergyFit()
        self.priors = PriorFit()
        self.domain = DomainSurvey(cutoff)
        for index, structure in enumerate(tqdm(data, desc="Surveying", leave=False, disable=None, delay=2)):
            if check is not None:
                check(index, structure)
            self.summary.add(structure)
            with located(f"Structure {index} of the training set"):
                self.priors.add(index, structure)
                self.domain.add(structure)
            if structure.weight_of("energy") > 0:
                self.energies.add(structure)


def calibrate(
    survey: Survey,
    charge_input: bool | None = None,
    spin_input: bool | None = None,
    isolated_energies: Mapping[int, float] | None = None,
) -> Calibration:
    """The constants of docs/training.md, "What is fitted first".

    Args:
        survey: Of the training set.
        charge_input, spin_input: False keeps that state out of the fit. Otherwise it enters if it varies.
        isolated_energies: By atomic number, in eV. They become the reference energies.
    """
    summary = survey.summary
    assert summary.atoms_range and summary.charge_range and summary.spin_range
    elements = sorted(map(number_of, summary.elements))
    known = _isolated_energies(elements, isolated_energies)
    uses_charge = charge_input is not False and summary.charge_range[0] < summary.charge_range[1]
    uses_spin = spin_input is not False and summary.spin_range[0] < summary.spin_range[1]
    fit = survey.energies.solve(elements, known, states_used=[uses_charge, uses_charge, uses_spin])
    return Calibration(
        elements=elements,
        reference_energies=(known if isolated_energies else fit.elements).tolist(),
        binding_energies=fit.elements.tolist() if isolated_energies else None,
        state_energies=fit.states.tolist(),
        # In symmetric crystals forces are rounding noise, and only the energies have a scale.
        energy_scale=max(summary.force_rms or 0.0, fit.residual) or 1.0,
        mean_neighbours=_mean_neighbours(survey.data, survey.cutoff),
        atom_range=tuple(map(int, summary.atoms_range)),
        charge_range=tuple(summary.charge_range),
        spin_range=tuple(summary.spin_range),
        priors=survey.priors.solve(survey.data, elements, survey.cutoff),
        domain=survey.domain.domain(survey.data),
    )


def _isolated_energies(elements: Sequence[int], given: Mapping[int, float] | None) -> np.ndarray:  # [elements] eV
    if not given:
        return np.zeros(len(elements))
    missing = sorted(set(elements) - set(given))
    if missing:
        raise InputError(f"Isolated-atom energies are given, but not for atomic numbers {missing}. Give all or none.")
    return np.array([given[number] for number in elements])


def _mean_neighbours(data: Sequence[Structure], cutoff: float) -> float:
    """At least 1, since sums over pairs are divided by it."""
    spaced = np.linspace(0, len(data) - 1, min(len(data), NEIGHBOUR_SAMPLE))
    sample = [data[int(index)] for index in spaced]
    pairs = sum(len(find_pairs(collate([structure]), cutoff, reach=inf)) for structure in sample)
    atoms = sum(len(structure.numbers) for structure in sample)
    return max(1.0, 2 * pairs / atoms)


class _FittedEnergies(NamedTuple):
    elements: np.ndarray  # [elements] eV, beyond the energies that were known
    states: np.ndarray  # [3] eV
    residual: float  # RMS of what is left, eV/atom


class _EnergyFit:
    """Least squares of E / N = (Σ_z n_z e_z + a q + b q² + c (multiplicity - 1)) / N.

    The rows are compressed by QR as they come. Normal equations would cost total energies half of their digits.
    """

    def __init__(self) -> None:
        self.rows: list[np.ndarray] = [np.zeros(FIRST_COUNT)]
        self.structures = 0

    def add(self, structure: Structure) -> None:
        states = [structure.charge, structure.charge**2, structure.spin - 1]
        row = np.concatenate([np.array([*states, structure.energy]), np.bincount(structure.numbers)])
        self.rows.append(row / len(structure.numbers))
        self.structures += 1
        if len(self.rows) >= ROWS_BEFORE_QR:
            self.rows = list(np.linalg.qr(self._matrix(), mode="r"))

    def solve(self, elements: Sequence[int], known: np.ndarray, states_used: Sequence[bool]) -> _FittedEnergies:
        """The solution of minimum norm, with the states taking only what composition cannot explain."""
        rows = self._matrix(least_columns=FIRST_COUNT + max(elements) + 1)
        counts = rows[:, FIRST_COUNT:][:, elements]
        states = np.where(states_used, rows[:, STATES], 0.0)
        energies = rows[:, ENERGY] - counts @ known
        inverse = np.linalg.pinv(counts, rcond=1e-10)

        def unexplained(columns: np.ndarray) -> np.ndarray:
            return columns - counts @ (inverse @ columns)

        free_states = unexplained(states)
        is_rounding = np.linalg.norm(free_states, axis=0) <= 1e-8 * np.linalg.norm(states, axis=0)
        free_states[:, is_rounding] = 0
        state_energies = np.linalg.pinv(free_states, rcond=1e-8) @ unexplained(energies)

        energies = energies - states @ state_energies
        residual = np.linalg.norm(unexplained(energies)) / max(self.structures, 1) ** 0.5
        return _FittedEnergies(inverse @ energies, state_energies, float(residual))

    def _matrix(self, least_columns: int = 0) -> np.ndarray:
        matrix = np.zeros((len(self.rows), max(least_columns, *map(len, self.rows))))
        for padded, row in zip(matrix, self.rows, strict=True):
            padded[: len(row)] = row
        return matrix
