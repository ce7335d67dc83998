"""The constants that a model takes from its training data rather than learns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np
from tqdm import tqdm

from data_lmdb import InputError, Structure, Summary, collate, find_pairs
from data_lmdb.errors import located
from data_lmdb.species import number_of
from range_e3.long_range.domain import Domain, DomainSurvey
from range_e3.physics.priors import PriorFit, Priors

NEIGHBOUR_SAMPLE = 200  # structures; the mean only sets a scale


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Python floats, so they stay float64 whatever the model is cast to."""

    elements: Sequence[int]
    """Atomic numbers, ascending."""
    reference_energies: Sequence[float]
    """One for each element, eV."""
    binding_energies: Sequence[float] | None = None
    """If the references are given isolated-atom energies: what an atom with neighbours adds on average, eV."""
    state_energies: Sequence[float] = (0.0, 0.0, 0.0)
    """Energy per unit of charge, charge² and multiplicity - 1, eV."""
    energy_scale: float = 1.0
    """The network's unit of energy, eV."""
    mean_neighbours: float = 20.0
    atom_range: Sequence[int] = (1, 1)
    charge_range: Sequence[float] | None = None
    spin_range: Sequence[float] | None = None
    ignore_cell: bool = False
    """How the training data was read, and so how `evaluate` reads by default."""
    relative_to: Sequence[str] = ()
    energy_unit: str | None = None
    length_unit: str | None = None
    priors: Priors | None = None
    """Of a model of beads."""
    domain: Domain | None = None
    """None where the training data is not known: in a new, an imported or a version 1 model."""

    def __post_init__(self) -> None:
        if isinstance(self.priors, dict):
            object.__setattr__(self, "priors", Priors.from_json(self.priors))
        if isinstance(self.domain, dict):
            object.__setattr__(self, "domain", Domain.from_json(self.domain))


class Survey:
    """One pass over the training data, in memory that does not grow with it."""

    def __init__(
        self, data: Sequence[Structure], cutoff: float, check: Callable[[int, Structure], None] | None = None
    ) -> None:
        self.data, self.summary, self.fit, self.priors = data, Summary(), _EnergyFit(), PriorFit()
        self.cutoff, self.domain = cutoff, DomainSurvey(cutoff)
        for index, structure in enumerate(tqdm(data, desc="Surveying", leave=False, disable=None, delay=2)):
            if check is not None:
                check(index, structure)
            self.summary.add(structure)
            with located(f"Structure {index} of the training set"):
                self.priors.add(index, structure)
                self.domain.add(structure)
            if structure.energy is not None:
                self.fit.add(structure)


def calibrate(
    survey: Survey,
    charge_input: bool | None = None,
    spin_input: bool | None = None,
    isolated_energies: Mapping[int, float] | None = None,
) -> Calibration:
    data, summary, cutoff = survey.data, survey.summary, survey.cutoff
    assert summary.atoms_range and summary.charge_range and summary.spin_range
    elements = sorted(map(number_of, summary.elements))
    if isolated_energies and (missing := sorted(set(elements) - set(isolated_energies))):
        raise InputError(f"Isolated-atom energies are given, but not for atomic numbers {missing}. Give all or none.")
    given = np.array([isolated_energies[z] if isolated_energies else 0.0 for z in elements])
    charge_used = charge_input is not False and summary.charge_range[0] < summary.charge_range[1]
    spin_used = spin_input is not False and summary.spin_range[0] < summary.spin_range[1]
    fitted, state_energies, spread = survey.fit.solve(elements, given, [charge_used, charge_used, spin_used])

    sample = [data[int(index)] for index in np.linspace(0, len(data) - 1, min(len(data), NEIGHBOUR_SAMPLE))]
    pairs = sum(len(find_pairs(collate([structure]), cutoff, reach=inf)) for structure in sample)
    return Calibration(
        elements=elements,
        reference_energies=(given if isolated_energies else fitted).tolist(),
        binding_energies=fitted.tolist() if isolated_energies else None,
        state_energies=state_energies.tolist(),
        # In symmetric crystals forces are rounding noise, and only the energies have a scale.
        energy_scale=max(summary.force_rms or 0.0, spread) or 1.0,
        mean_neighbours=max(1.0, 2 * pairs / sum(len(structure.numbers) for structure in sample)),
        atom_range=tuple(map(int, summary.atoms_range)),
        charge_range=tuple(summary.charge_range),
        spin_range=tuple(summary.spin_range),
        priors=survey.priors.solve(data, elements, cutoff),
        domain=survey.domain.domain(data),
    )


class _EnergyFit:
    """Least squares of the energy per atom, streamed through QR: normal equations would cost totals half their digits.

    A row holds charge, charge², multiplicity - 1 and the energy, then the count of each number up to the largest.
    """

    def __init__(self) -> None:
        self.rows: list[np.ndarray] = [np.zeros(4)]
        self.count = 0

    def add(self, structure: Structure) -> None:
        head = np.array([structure.charge, structure.charge**2, structure.spin - 1, structure.energy])
        self.rows.append(np.concatenate([head, np.bincount(structure.numbers)]) / len(structure.numbers))
        self.count += 1
        if len(self.rows) >= 4096:
            self.rows = list(np.linalg.qr(self._matrix(), mode="r"))

    def _matrix(self, width: int = 0) -> np.ndarray:
        matrix = np.zeros((len(self.rows), max(width, *map(len, self.rows))))
        for padded, row in zip(matrix, self.rows, strict=True):
            padded[: len(row)] = row
        return matrix

    def solve(
        self, elements: Sequence[int], given: np.ndarray, states_used: Sequence[bool]
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Energies of the elements beyond `given`, those of the states, and the RMS of what is left per atom."""
        rows = self._matrix(5 + max(elements))
        counts, states = rows[:, 4:][:, elements], rows[:, :3] * np.array(states_used)
        target = rows[:, 3] - counts @ given
        # The minimum-norm solution, with states taking only what composition cannot explain.
        inverse = np.linalg.pinv(counts, rcond=1e-10)
        unexplained = states - counts @ (inverse @ states)
        unexplained[:, np.linalg.norm(unexplained, axis=0) <= 1e-8 * np.linalg.norm(states, axis=0)] = 0
        state_energies = np.linalg.pinv(unexplained, rcond=1e-8) @ (target - counts @ (inverse @ target))
        target = target - states @ state_energies
        fitted = inverse @ target
        return fitted, state_energies, float(np.linalg.norm(target - counts @ fitted) / max(self.count, 1) ** 0.5)
