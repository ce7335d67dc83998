"""Fit a force field to labelled structures."""

from range_e3.runs.signals import Interrupted
from range_e3.training.config import DataConfig, RunConfig, TrainConfig
from range_e3.training.run import train
from range_e3.training.trainer import TrainingDiverged

__all__ = ["DataConfig", "RunConfig", "TrainConfig", "TrainingDiverged", "Interrupted", "train"]
