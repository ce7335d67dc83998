"""The loss and the errors on held-out data. A few wrong labels must not pick the best model."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np
import torch

from data_lmdb import Batch, Structure
from range_e3.evaluation.errors import Errors
from range_e3.evaluation.run import comparable, is_bulk_or_has_stress, merged_over, predictions
from range_e3.model.force_field import ForceField
from range_e3.runs.ranks import Ranks
from range_e3.training.loss import Loss
from range_e3.training.progress.outliers import StructureErrors, softened
from range_e3.training.terms import LabelError

BEND = 3.0  # energy scales; an error beyond it is worse than that of no model, and counts logarithmically


@dataclass
class Validation:
    """What one model does on the validation set."""

    loss: float
    """Without penalties."""
    forces_rmse: float | None
    """With errors beyond the bend softened, eV/Å. None if the loss has no forces."""
    errors: Errors
    structures: StructureErrors


def validate(model: ForceField, data: Sequence[Structure], loss: Loss, ranks: Ranks, workers: int) -> Validation:
    """Every rank gets the same.

    Each label enters as the mean over the structures of their errors, not of their squares. A wrong label then adds
    nearly the same to every epoch, and a right one still counts in full. An infinite `outlier_factor` gives the plain
    loss of all `data` as one step.
    """

    def wants_stress(batch: Batch) -> bool:
        return is_bulk_or_has_stress(batch) or loss.wants_stress(batch)

    errors, structures = Errors(), StructureErrors(data)
    label_terms = [number for number, term in enumerate(loss.terms) if isinstance(term, LabelError)]
    totals = torch.zeros(len(loss.terms), dtype=torch.float64)
    counts = torch.zeros_like(totals)
    shares = totals.new_zeros(len(loss.terms), len(data))  # of each structure in a total
    weights = torch.zeros_like(shares)  # and in a count, times its weight in the data
    for indices, batch, outputs in predictions(model, data, ranks, workers, wants_stress, loss.wants_born_charges):
        compared = comparable(model, outputs)
        errors.add(compared, batch)
        structures.add(indices, compared, batch)
        counts += loss.counts(batch)
        for number, term in enumerate(loss.terms):
            if isinstance(term, LabelError):
                shares[number, indices], weights[number, indices] = term.of_structures(compared, batch)
            else:
                totals[number] += term.total(outputs, batch)
    totals, counts = ranks.sum(torch.stack([totals, counts]))
    shares, weights = ranks.sum(torch.stack([shares, weights]))
    structures.merge_over(ranks)

    bend = inf if loss.outlier_factor == inf else BEND * loss.energy_scale
    of_labels = 0.0
    for number in label_terms:
        if bend < inf and counts[number] > 0:
            total = _sum_of_errors(shares[number].numpy(), weights[number].numpy(), loss.is_squared, bend)
            of_labels += total / counts[number].item() / loss.energy_scale
        else:
            totals[number] = shares[number].sum()
    value = of_labels + loss.of_data(loss.sum_of_means(totals, counts)).item()

    has_forces = loss.weighs("forces") and "forces" in structures.labels()
    forces_rmse = structures.rmse("forces", bend) if has_forces else None
    return Validation(value, forces_rmse, merged_over(ranks, errors), structures)


def _sum_of_errors(shares: np.ndarray, weights: np.ndarray, is_squared: bool, bend: float) -> float:  # [structures]
    labelled = weights > 0
    means = shares[labelled] / weights[labelled]
    return float(softened(np.sqrt(means) if is_squared else means, bend) @ weights[labelled])
