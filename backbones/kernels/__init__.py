"""Fused row-wise operations: each is written once, as a formula, and runs as plain torch or as generated C."""

from backbones.kernels.formula import SHARED, Block, Formula, Rows
from backbones.kernels.kernel import Kernel, set_fused

__all__ = ["SHARED", "Block", "Formula", "Kernel", "Rows", "set_fused"]
