"""The loss and the errors on held-out data."""

from collections.abc import Sequence

import torch

from data_lmdb import Batch, Structure
from range_e3.evaluation.errors import Errors
from range_e3.evaluation.run import is_bulk_or_has_stress, merged_over, predictions
from range_e3.model.force_field import ForceField
from range_e3.runs.ranks import Ranks
from range_e3.training.loss import Loss


def validate(
    model: ForceField, data: Sequence[Structure], loss: Loss, ranks: Ranks, workers: int
) -> tuple[float, Errors]:
    """The `loss` of all `data` as one step, without penalties, and the errors. Every rank gets the same."""

    def wants_stress(batch: Batch) -> bool:
        return is_bulk_or_has_stress(batch) or loss.wants_stress(batch)

    errors = Errors()
    totals = torch.zeros(len(loss.terms), dtype=torch.float64)
    counts = torch.zeros_like(totals)
    for _, batch, outputs in predictions(model, data, ranks, workers, wants_stress):
        errors.add(outputs, batch)
        totals += loss.totals(outputs, batch)
        counts += loss.counts(batch)
    totals, counts = ranks.sum(torch.stack([totals, counts]))
    return loss.of_data(loss.sum_of_means(totals, counts)).item(), merged_over(ranks, errors)
