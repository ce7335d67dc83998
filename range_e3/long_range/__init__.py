"""Blocks that connect atoms beyond the cutoff. Any of them works with any backbone."""

from range_e3.long_range.base import LongRange, NoLongRange
from range_e3.long_range.ewald import Ewald
from range_e3.long_range.masters import Range
from range_e3.long_range.p3m.block import NeuralP3M

__all__ = ["Ewald", "LongRange", "NeuralP3M", "NoLongRange", "Range"]
