"""Blocks that connect atoms beyond the cutoff. Any of them works with any backbone."""

from range_e3.long_range.base import LongRange, NoLongRange
from range_e3.long_range.masters import Range

__all__ = ["LongRange", "NoLongRange", "Range"]
