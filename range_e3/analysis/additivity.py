"""How far a model is from giving two distant molecules the sum of their energies."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_lmdb import InputError, Structure, collate
from range_e3.evaluation import Errors, measure
from range_e3.model.force_field import ForceField

SEED = 0  # every model meets the same pairs


def additivity_errors(model: ForceField, data: Sequence[Structure], gap: float, pairs: int = 20) -> Errors:
    """E(A ∪ B) - E(A) - E(B) of `model`, and the same for its forces.

    A and B are drawn from the molecules in `data`, `pairs` times, and are placed `gap` Å apart.
    """
    if gap < model.config.cutoff:
        raise InputError(f"The gap is {gap} Å, but must be at least the model's cutoff, {model.config.cutoff} Å.")
    drawn = np.random.default_rng(SEED).integers(len(data), size=(pairs, 2))
    return measure(model, [_distant_pair(model, data[left], data[right], gap) for left, right in drawn])


def _distant_pair(model: ForceField, left: Structure, right: Structure, gap: float) -> Structure:
    """One structure of both, whose labels are the model's own values for each alone."""
    if left.pbc.any() or right.pbc.any():
        raise InputError("Additivity is measured on molecules, but a structure is periodic. Try --ignore-cell.")
    right = _placed_beside(right, left, gap)
    alone = model(collate([left, right]).to(model.device))
    return Structure(
        numbers=np.concatenate([left.numbers, right.numbers]),
        positions=np.concatenate([left.positions, right.positions]),
        energy=alone.energy.sum().item(),
        forces=alone.forces.cpu().numpy(),
        charge=left.charge + right.charge,
        spin=left.spin + right.spin - 1,  # the multiplicity 2 S + 1, with the spins aligned
    )


def _placed_beside(moved: Structure, fixed: Structure, gap: float) -> Structure:
    """With the two centroids on a line along x, and an empty slab `gap` Å thick between the molecules."""
    _, shift_y, shift_z = fixed.positions.mean(0) - moved.positions.mean(0)
    shift_x = fixed.positions[:, 0].max() - moved.positions[:, 0].min() + gap
    return replace(moved, positions=moved.positions + [shift_x, shift_y, shift_z])
