"""The terms of the loss. docs/new-loss.md shows how to add one."""

import torch
from torch import Tensor

from backbones import Registry
from data_lmdb import LABELS, Batch
from range_e3.evaluation.errors import count_values, on_rows, residual
from range_e3.model.force_field import ForceField, Outputs


class LossTerm:
    """A mean over the data, a penalty on the model's parameters, or both:

        loss = sqrt(Σ_terms total / count) / energy scale + Σ_terms penalty

    `total` and `count` are first summed over all batches and ranks of a step, so the loss does not depend on how those
    are cut. Autograd supplies every derivative. The constructor takes the term's options, and any of the keywords
    `cutoff` (Å) and `energy_scale` (eV).
    """

    def total(self, outputs: Outputs, batch: Batch) -> Tensor | float:  # []
        """The term summed over one `batch`, with its weight, like a squared error in eV and Å. Never negative."""
        return 0.0

    def count(self, batch: Batch) -> Tensor | int:  # []
        """How many numbers `total` sums over."""
        return len(batch)

    def wants_stress(self, batch: Batch) -> bool:
        """Whether `total` needs `outputs["stress"]` for this `batch`."""
        return False

    def penalty(self, model: ForceField) -> Tensor | float:  # []
        """What depends on the parameters of the `model` alone, times the term's weight."""
        return 0.0


class SquaredError(LossTerm):
    """weight × mean(w_s (prediction - label)²), over the components of one `label`; w_s is what the data says."""

    def __init__(self, label: str, weight: float) -> None:
        self.label = label
        self.weight = weight

    def total(self, outputs: Outputs, batch: Batch) -> Tensor | float:
        if self.label not in outputs or self.label not in batch.labels:
            return 0.0
        error = residual(self.label, outputs, batch, batch.has[self.label])
        if LABELS[self.label].extensive:
            error = error / on_rows(self.label, batch.sizes, batch)
        return self.weight * torch.sum(on_rows(self.label, batch.weights[self.label], batch) * error.square())

    def count(self, batch: Batch) -> Tensor | int:
        return count_values(self.label, batch, batch.has[self.label]) if self.label in batch.labels else 0

    def wants_stress(self, batch: Batch) -> bool:
        return self.label == "stress" and "stress" in batch.labelled


class BlockPenalty(LossTerm):
    """weight × the long-range block's own penalty, which for masters is the size gate's Σ |p1|."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def penalty(self, model: ForceField) -> Tensor | float:
        return self.weight * model.long_range.penalty()


LOSS_TERMS: Registry[LossTerm] = Registry(
    kind="loss", entry_point_group="range_e3.losses", built_in={}, supplied=("cutoff", "energy_scale")
)


def register_loss(name: str, term: type[LossTerm]) -> None:
    """Make `train.losses=[name]` add this term, in this process. An installed entry point does so in every process."""
    LOSS_TERMS.register(name, term)
