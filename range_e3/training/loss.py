"""The training loss."""

from collections.abc import Mapping

import torch
from torch import Tensor

from data_lmdb import Batch
from range_e3.evaluation.errors import residuals
from range_e3.model.force_field import Prediction
from range_e3.training.config import TrainConfig

TERMS = ("energy_per_atom", "forces", "stress")


def mean_square_shares(prediction: Prediction, batch: Batch, counts: Tensor) -> dict[str, Tensor]:
    """What a batch adds to the mean squared errors of a step that has `counts` [terms] labels in all."""
    found = residuals(prediction, batch)
    return {name: found[name].square().sum() / counts[n].clamp(min=1) for n, name in enumerate(TERMS) if name in found}


def squared_loss(mean_squares: Mapping[str, Tensor | float], config: TrainConfig, energy_scale: float) -> Tensor:
    """The weighted sum, in units of the data's scale. The shares of a step's batches add up."""
    weights = dict(zip(TERMS, (config.energy_weight, config.forces_weight, config.stress_weight), strict=True))
    total = sum(weight * mean_squares[name] for name, weight in weights.items() if name in mean_squares)
    return torch.as_tensor(total, dtype=torch.float64) / energy_scale**2


def root(squared: Tensor) -> Tensor:
    """The loss. Under the root the gradient keeps its size as errors fall, so one clipping norm serves a whole run."""
    return (squared + 1e-20).sqrt()
