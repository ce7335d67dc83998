"""Fit a force field to labelled structures."""

from range_e3.training.config import DataConfig, RunConfig, TrainConfig
from range_e3.training.loop import TrainingDiverged, train

__all__ = ["DataConfig", "RunConfig", "TrainConfig", "TrainingDiverged", "train"]
