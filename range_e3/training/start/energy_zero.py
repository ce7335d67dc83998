"""Bring a trained model's energies and the labels of a run to one zero, through the energies of elements and states."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.linalg import block_diag, null_space

from data_lmdb import Structure, collate, plan_batches, sizes_of
from data_lmdb.species import number_of
from range_e3.evaluation.run import BATCH_ATOMS
from range_e3.model.calibration import Calibration
from range_e3.model.force_field import ForceField
from range_e3.training.data.energy_fit import STATE_TERMS, energy_terms
from range_e3.training.data.screening import evenly_spaced, least_absolute_fit, usual
from range_e3.training.data.survey import Survey, isolated_energies_of
from range_e3.training.data.views import EnergyShift

logger = logging.getLogger(__name__)

SAMPLE_ATOMS = 50_000  # on which the model's energies are set against the labels
FEWEST_SAMPLED, MOST_SAMPLED = 50, 1000  # structures
# In eV/atom. A smaller offset may be the model's own error, and the network soon learns it. With replay it can learn a
# larger one without harm, and the energies of the earlier data are worth keeping.
OTHER_LEVEL, OTHER_LEVEL_WITH_REPLAY = 0.1, 1.0
NEGLIGIBLE = 0.02  # eV/atom
STRONGEST_BINDING = 15.0  # eV for one atom; tungsten and diamond stay below 9


class Misfit:
    """Label minus prediction for the energies per atom, on a sample of `data`.

    A *shift* [terms] in eV is added to the model's energies of its elements and states, as `energy_terms` lists them.
    """

    def __init__(self, model: ForceField, data: Sequence[Structure]) -> None:
        elements = model.calibration.elements
        count = int(np.clip(SAMPLE_ATOMS / sizes_of(data).mean(), FEWEST_SAMPLED, MOST_SAMPLED))
        sample = [structure for structure in evenly_spaced(data, count) if structure.weight_of("energy") > 0]
        terms = [energy_terms(structure, elements) for structure in sample]
        self.terms = np.reshape(terms, (len(sample), len(elements) + STATE_TERMS))
        self.errors = np.zeros(len(sample))
        for indices in plan_batches(sizes_of(sample), np.arange(len(sample)), None, BATCH_ATOMS):
            batch = collate([sample[index] for index in indices])
            with torch.no_grad():
                self.errors[indices] = ((batch.labels["energy"] - model.energy(batch)) / batch.sizes).numpy()

    def size(self, shift: np.ndarray) -> float:
        """The usual error that is left, in eV/atom; 0 without energies."""
        return usual(abs(self.errors - self.terms @ shift))

    def fitted(self, guess: np.ndarray, directions: np.ndarray) -> np.ndarray:  # [terms], [terms, free] → [terms]
        """The best shift along the `directions`. Where the sample says nothing, it is the `guess`."""
        if not self.errors.size or not directions.size:
            return guess
        return guess + directions @ least_absolute_fit(self.terms @ directions, self.errors - self.terms @ guess)


def refitted(
    model: ForceField,
    earlier: Calibration,
    survey: Survey,
    valid: Sequence[Structure],
    has_replay: bool,
    wish: bool | None,
) -> Calibration:
    """The calibration of a `model` that was adapted from the `earlier` one, with energies for what is new to it.

    The other elements' energies are fitted again if that is the user's `wish`, or if the labels of the `survey` are at
    another level of theory and the `valid` ones do not speak against it.
    """
    calibration = model.calibration
    if not survey.labels.energies.structures:
        return calibration
    misfit, elements = Misfit(model, survey.data), calibration.elements
    # The labels alone give a first guess, from all structures and not only the sample.
    fit = survey.labels.energies.solve(elements, np.array(calibration.bound_energies()), [False] * STATE_TERMS)
    new_states = _new_states(model, earlier)

    def shift_of(is_free: np.ndarray) -> np.ndarray:  # [elements] → [terms]
        guess = np.append(np.where(is_free, fit.elements, 0.0), np.zeros(STATE_TERMS))
        return misfit.fitted(guess, block_diag(np.eye(len(elements))[:, is_free], new_states))

    of_the_new, of_all = shift_of(~np.isin(elements, earlier.elements)), shift_of(np.full(len(elements), True))
    offset = misfit.size(of_the_new)
    if wish is None:
        is_far = offset > (OTHER_LEVEL_WITH_REPLAY if has_replay else OTHER_LEVEL)
        wish = not earlier.knows_energy_zero
        if is_far and misfit.size(of_all) < offset / 2 and not wish:
            held_out = Misfit(model, valid)
            wish = held_out.size(of_all) <= held_out.size(of_the_new)
    if wish:
        logger.info("The model's energies were %.3g eV/atom off, so its reference energies are fitted again.", offset)
    shift = of_all if wish else of_the_new
    return replace(
        calibration,
        reference_energies=(calibration.reference_energies + shift[:-STATE_TERMS]).tolist(),
        state_energies=(calibration.state_energies + shift[-STATE_TERMS:]).tolist(),
    )


def with_isolated_atoms(calibration: Calibration, survey: Survey, isolated: Mapping[int, float]) -> Calibration:
    """Their energies, by atomic number, become references. The structures of the `survey` keep their energies.

    Where compositions have not determined the elements' energies, as with one molecule, these can be hundreds of eV off
    and cancel. As binding energies they would fade with an atom's neighbours, and so become forces.
    """
    if not isolated:
        return calibration
    isolated_energies_of(sorted(map(number_of, survey.summary.elements)), isolated)  # all must be given
    own = zip(calibration.elements, calibration.reference_energies, strict=True)
    references = [isolated.get(number, energy) for number, energy in own]
    binding = np.subtract(calibration.bound_energies(), references)
    if abs(binding).max() > STRONGEST_BINDING:
        earlier = np.array(calibration.binding_energies or [0.0] * len(references))
        binding = earlier + survey.labels.energies.determined_part(calibration.elements, binding - earlier)
    return replace(calibration, reference_energies=references, binding_energies=binding.tolist())


def replay_shift(model: ForceField, earlier: Calibration, replay: Sequence[Structure]) -> EnergyShift:
    """What takes the replayed energies to the zero of the `model`, whichever zero they have."""
    now = model.calibration
    before = dict(zip(earlier.elements, earlier.bound_energies(), strict=True))
    of_elements = [before.get(z, energy) - energy for z, energy in zip(now.elements, now.bound_energies(), strict=True)]
    shift = np.append(of_elements, np.subtract(earlier.state_energies, now.state_energies))  # back to the earlier model
    misfit = Misfit(model, replay)
    fitted = misfit.fitted(shift, np.eye(len(shift))[:, :-STATE_TERMS])
    if misfit.size(shift) > max(NEGLIGIBLE, 2 * misfit.size(fitted)):
        shift = fitted
    return EnergyShift(list(now.elements), (-shift).tolist())


def _new_states(model: ForceField, earlier: Calibration) -> np.ndarray:  # [state terms, free]
    """The changes of a q + b q² + c (multiplicity - 1) that leave the states of the `earlier` training alone."""
    charges = np.array(earlier.charge_range or [0.0])
    if np.ptp(charges) > 1.5:  # another lies between the ends
        charges = np.append(charges, charges.mean())
    spins = np.array(earlier.spin_range or [1])
    of_charge = null_space(np.stack([charges, charges**2], axis=1)) if model.config.charge_input else np.zeros((2, 0))
    of_spin = null_space(spins[:, None] - 1.0) if model.config.spin_input else np.zeros((1, 0))
    return block_diag(of_charge, of_spin)
