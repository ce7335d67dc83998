"""The training loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from data_lmdb import Batch
from range_e3.evaluation.errors import residuals
from range_e3.force_field import Prediction
from range_e3.training.config import TrainConfig


def loss_weights(config: TrainConfig) -> dict[str, float]:
    return {"energy_per_atom": config.energy_weight, "forces": config.forces_weight, "stress": config.stress_weight}


def weighted_loss(mean_squares: Mapping[str, Any], config: TrainConfig, energy_scale: float) -> Any:
    """The root of the weighted mean squared errors, in units of the data's scale.

    Under the root, the gradient keeps its size as the errors fall, so one clipping norm and one penalty weight serve
    the whole run.
    """
    total = sum(weight * mean_squares[name] for name, weight in loss_weights(config).items() if name in mean_squares)
    return (total / energy_scale**2 + 1e-20) ** 0.5


def batch_mean_squares(prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
    """Over the labels that are present; zero for a kind that this batch lacks."""
    return {name: part.square().sum() / max(part.numel(), 1) for name, part in residuals(prediction, batch).items()}
