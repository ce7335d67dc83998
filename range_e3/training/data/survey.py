"""One pass over the training data, in memory that does not grow with it, gives a model's `Calibration`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

import numpy as np

from data_lmdb import InputError, Structure, Summary, collate, find_pairs
from data_lmdb.errors import located
from data_lmdb.species import number_of
from range_e3.long_range.domain import Domain, DomainSurvey
from range_e3.model.calibration import Calibration
from range_e3.physics.priors import PriorFit
from range_e3.training.data.energy_fit import EnergyFit
from range_e3.training.data.passes import Passes
from range_e3.training.data.screening import Screen, evenly_spaced, force_rms

NEIGHBOUR_SAMPLE = 200  # structures; the mean only sets a scale
MOST_NAMED = 10  # structures in a message

Check = Callable[[int, Structure], None]
"""It may refuse the structure at an index, before that counts."""


@dataclass
class LabelFindings:
    """The sizes of the energies and forces, without those that a `Screen` finds far from the others."""

    energies: EnergyFit = field(default_factory=EnergyFit)
    force_components: int = 0
    force_squares: float = 0.0  # (eV/Å)², their sum
    far: int = 0  # structures
    first_far: list[int] = field(default_factory=list)  # the indices of some

    @property
    def force_rms(self) -> float:
        """0 without forces."""
        return (self.force_squares / max(self.force_components, 1)) ** 0.5

    def add(self, index: int, structure: Structure, screen: Screen) -> None:
        """Far forces count as usual ones. Without them, nothing might be left but the zeros of symmetric crystals."""
        far_energy = far_forces = False
        if structure.weight_of("energy") > 0:
            far_energy = screen.has_far_energy(structure)
            if not far_energy:
                self.energies.add(structure)
        if structure.weight_of("forces") > 0:
            far_forces = screen.has_far_forces(structure)
            rms = screen.usual_forces if far_forces else force_rms(structure)
            self.force_components += structure.positions.size
            self.force_squares += structure.positions.size * rms**2
        if far_energy or far_forces:
            self.far += 1
            self.first_far = [*self.first_far, index][:MOST_NAMED]

    def merge(self, other: "LabelFindings") -> None:
        """Add the structures that follow."""
        self.energies.merge(other.energies)
        self.force_components += other.force_components
        self.force_squares += other.force_squares
        self.far += other.far
        self.first_far = [*self.first_far, *other.first_far][:MOST_NAMED]


@dataclass
class _Findings:
    """Of some of the training structures."""

    domain: DomainSurvey
    summary: Summary = field(default_factory=Summary)
    labels: LabelFindings = field(default_factory=LabelFindings)
    priors: PriorFit = field(default_factory=PriorFit)

    def merge(self, other: "_Findings") -> None:
        self.domain.merge(other.domain)
        self.summary.merge(other.summary)
        self.labels.merge(other.labels)
        self.priors.merge(other.priors)


class Survey:
    """What is known of the training `data` for a model with this `cutoff` (Å).

    The `passes` may be shared among ranks, or have been made before. By default this process makes them alone.
    A warm start gives the domain of its earlier data as `start`. No two surveys of a run share a `name`.
    """

    def __init__(
        self,
        data: Sequence[Structure],
        cutoff: float,
        check: Check | None = None,
        passes: Passes | None = None,
        start: Domain | None = None,
        name: str = "training",
    ) -> None:
        screen = Screen(data)

        def add(findings: _Findings, index: int, structure: Structure) -> None:
            if check is not None:
                check(index, structure)
            with located(f"Structure {index} of the {name} set"):
                findings.priors.add(index, structure)
                findings.domain.add(structure)
            findings.summary.add(structure)
            findings.labels.add(index, structure, screen)

        passes = passes or Passes()
        findings = passes.run(f"survey of {name}", data, _Findings(DomainSurvey(cutoff)), add)
        self.data = data
        self.cutoff = cutoff
        self.summary = findings.summary
        self.labels = findings.labels
        self.largest_residual = screen.energies.limit if screen.energies else inf  # eV/atom
        self.priors = findings.priors
        self.domain = findings.domain.domain(partial(passes.any, f"endless fragments of {name}", data), start)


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
    known = isolated_energies_of(elements, isolated_energies)
    uses_charge = charge_input is not False and summary.charge_range[0] < summary.charge_range[1]
    uses_spin = spin_input is not False and summary.spin_range[0] < summary.spin_range[1]
    fit = survey.labels.energies.solve(elements, known, states_used=[uses_charge, uses_charge, uses_spin])
    residual = min(fit.residual, survey.largest_residual)  # a rare composition's label passes the screen unjudged
    return Calibration(
        elements=elements,
        reference_energies=(known if isolated_energies else fit.elements).tolist(),
        binding_energies=fit.elements.tolist() if isolated_energies else None,
        state_energies=fit.states.tolist(),
        # In symmetric crystals forces are rounding noise, and only the energies have a scale.
        energy_scale=max(survey.labels.force_rms, residual) or 1.0,
        mean_neighbours=_mean_neighbours(survey.data, survey.cutoff),
        atom_range=tuple(map(int, summary.atoms_range)),
        charge_range=tuple(summary.charge_range),
        spin_range=tuple(summary.spin_range),
        priors=survey.priors.solve(survey.data, elements, survey.cutoff),
        domain=survey.domain,
    )


def isolated_energies_of(elements: Sequence[int], given: Mapping[int, float] | None) -> np.ndarray:  # [elements] eV
    """Zeros if none is `given`."""
    if not given:
        return np.zeros(len(elements))
    missing = sorted(set(elements) - set(given))
    if missing:
        raise InputError(f"Isolated-atom energies are given, but not for atomic numbers {missing}. Give all or none.")
    return np.array([given[number] for number in elements])


def _mean_neighbours(data: Sequence[Structure], cutoff: float) -> float:
    """At least 1, since sums over pairs are divided by it."""
    sample = evenly_spaced(data, NEIGHBOUR_SAMPLE)
    pairs = sum(len(find_pairs(collate([structure]), cutoff, reach=inf)) for structure in sample)
    atoms = sum(len(structure.numbers) for structure in sample)
    return max(1.0, 2 * pairs / atoms)
