"""Fit a force field to labelled structures."""

from range_e3.training.config import DataConfig, RunConfig, TrainConfig
from range_e3.training.run import run_training, train
from range_e3.training.terms import LossTerm, register_loss
from range_e3.training.trainer import TrainingDiverged

__all__ = [
    "DataConfig",
    "LossTerm",
    "RunConfig",
    "TrainConfig",
    "TrainingDiverged",
    "register_loss",
    "run_training",
    "train",
]
