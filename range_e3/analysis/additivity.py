"""How far a model is from giving two distant molecules the sum of their energies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from data_lmdb import InputError, Structure, collate
from range_e3.evaluation.errors import Errors
from range_e3.evaluation.report import measure
from range_e3.model.force_field import ForceField


def additivity_errors(model: ForceField, data: Sequence[Structure], gap: float, pairs: int = 20) -> Errors:
    """Errors on random pairs of structures `gap` Å apart, against the same model's values for each alone."""
    if gap < model.config.cutoff:
        raise InputError(f"The gap is {gap} Å, but must be at least the model's cutoff, {model.config.cutoff} Å.")
    return measure(model, list(_distant_pairs(model, data, gap, pairs)))


def _distant_pairs(model: ForceField, data: Sequence[Structure], gap: float, pairs: int) -> Iterator[Structure]:
    for indices in np.random.default_rng(0).integers(len(data), size=(pairs, 2)):
        left, right = (data[index] for index in indices)
        if left.pbc.any() or right.pbc.any():
            raise InputError("Additivity is measured on molecules, but a structure is periodic. Try --ignore-cell.")
        shift = left.positions.mean(0) - right.positions.mean(0)
        shift[0] = left.positions[:, 0].max() - right.positions[:, 0].min() + gap
        right = replace(right, positions=right.positions + shift)
        alone = model(collate([left, right]).to(model.device))
        yield Structure(
            numbers=np.concatenate([left.numbers, right.numbers]),
            positions=np.concatenate([left.positions, right.positions]),
            energy=alone.energy.sum().item(),
            forces=alone.forces.cpu().numpy(),
            charge=left.charge + right.charge,
            spin=left.spin + right.spin - 1,
        )
