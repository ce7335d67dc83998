"""RANGE (Caruso et al., Nat. Commun. 2026): after a layer, masters read the atoms and the atoms read the masters.

docs/method.md has the equations. Start reading at block.py.
"""

from range_e3.long_range.masters.block import Range

__all__ = ["Range"]
