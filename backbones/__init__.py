"""Local networks. Each sees elements and pair vectors only, so none reaches past its layers × cutoff."""

from backbones.base import SCALAR, VECTOR, Backbone, Edges, Features, LayerOutput
from backbones.options import OptionError, Options, Within
from backbones.registry import BACKBONES, Registry, register_backbone

__all__ = [
    "BACKBONES",
    "SCALAR",
    "VECTOR",
    "Backbone",
    "Edges",
    "Features",
    "LayerOutput",
    "OptionError",
    "Options",
    "Registry",
    "Within",
    "register_backbone",
]
