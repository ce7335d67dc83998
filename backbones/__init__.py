"""Local networks. Each sees elements and pair vectors only, so none reaches past its layers × cutoff."""

from backbones.base import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.mace import Mace
from backbones.nequip import Nequip

__all__ = ["SCALAR", "Backbone", "Edges", "Features", "LayerOutput", "Mace", "Nequip"]
