"""Local networks. Each sees elements and pair vectors only, so none reaches past its layers × cutoff."""

from backbones.base import SCALAR, VECTOR, Backbone, Edges, Features, LayerOutput, OptionError
from backbones.registry import backbone_class, backbone_options, register_backbone

__all__ = [
    "SCALAR",
    "VECTOR",
    "Backbone",
    "Edges",
    "Features",
    "LayerOutput",
    "OptionError",
    "backbone_class",
    "backbone_options",
    "register_backbone",
]
