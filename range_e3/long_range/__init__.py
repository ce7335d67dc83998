"""Blocks that connect atoms beyond the cutoff. Any of them works with any backbone.

docs/new-block.md shows how to add one.
"""

from range_e3.long_range.base import LongRange, NoLongRange
from range_e3.long_range.ewald import Ewald
from range_e3.long_range.masters import Range
from range_e3.long_range.options import BlockOptions, LayerOptions, TrainingData
from range_e3.long_range.p3m import NeuralP3M
from range_e3.long_range.registry import BLOCKS, register_long_range

__all__ = [
    "BLOCKS",
    "BlockOptions",
    "Ewald",
    "LayerOptions",
    "LongRange",
    "NeuralP3M",
    "NoLongRange",
    "Range",
    "TrainingData",
    "register_long_range",
]
