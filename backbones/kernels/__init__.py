"""Fused row-wise operations. Each is written once, as a formula, and runs as plain torch, C or Triton.

    formula ──> backends/torch                       on tensors, with derivatives by autograd
            └─> tracing ──> program ──> backends/c, backends/triton
                            └─ differentiate ─┘      to any order; `autograd` joins the results to torch

Nothing here knows of atoms or irreps.
"""

from backbones.kernels.formula import SHARED, Block, Formula, Rows
from backbones.kernels.kernel import Kernel, set_fused

__all__ = ["SHARED", "Block", "Formula", "Kernel", "Rows", "set_fused"]
