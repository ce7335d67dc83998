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
from range_e3.training.energy_fit import EnergyFit
from range_e3.training.passes import Passes

NEIGHBOUR_SAMPLE = 200  # structures; the mean only sets a scale

Check = Callable[[int, Structure], None]
"""It may refuse the structure at an index, before that counts."""


@dataclass
class _Findings:
    """Of some of the training structures."""

    domain: DomainSurvey
    summary: Summary = field(default_factory=Summary)
    energies: EnergyFit = field(default_factory=EnergyFit)
    priors: PriorFit = field(default_factory=PriorFit)

    def add(self, index: int, structure: Structure) -> None:
        with located(f"Structure {index} of the training set"):
            self.priors.add(index, structure)
            self.domain.add(structure)
        self.summary.add(structure)
        if structure.weight_of("energy") > 0:
            self.energies.add(structure)

    def merge(self, other: "_Findings") -> None:
        self.domain.merge(other.domain)
        self.summary.merge(other.summary)
        self.energies.merge(other.energies)
        self.priors.merge(other.priors)


class Survey:
    """What is known of the training `data` for a model with this `cutoff` (Å).

    The `passes` may be shared among ranks, or have been made before. By default this process makes them alone.
    """

    def __init__(
        self, data: Sequence[Structure], cutoff: float, check: Check | None = None, passes: Passes | None = None
    ) -> None:
        def add(findings: _Findings, index: int, structure: Structure) -> None:
            if check is not None:
                check(index, structure)
            findings.add(index, structure)

        passes = passes or Passes()
        findings = passes.run("survey", data, _Findings(DomainSurvey(cutoff)), add)
        self.data = data
        self.cutoff = cutoff
        self.summary = findings.summary
        self.energies = findings.energies
        self.priors = findings.priors
        self.domain = finished_domain(findings.domain, data, passes)


def finished_domain(
    survey: DomainSurvey, data: Sequence[Structure], passes: Passes, start: Domain | None = None
) -> Domain:
    """Of the `data` that a `survey` has seen, and of the domain at the `start`. It may add to the `passes`."""
    return survey.domain(partial(passes.any, "endless fragments", data), start)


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
        domain=survey.domain,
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
