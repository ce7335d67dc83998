"""Machine-learned force fields with long-range reach: RANGE master nodes on e3nn backbones."""

from backbones import register_backbone
from range_e3.inference.calculator import Calculator
from range_e3.inference.freezing import freeze
from range_e3.model.build import build_model
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField, Prediction
from range_e3.model.model_file import load, save
from range_e3.model.warm_start import attach_masters

__all__ = [
    "Calculator",
    "ForceField",
    "ModelConfig",
    "Prediction",
    "attach_masters",
    "build_model",
    "freeze",
    "load",
    "register_backbone",
    "save",
]
