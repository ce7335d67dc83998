"""NequIP's equivariant nonlinearity."""

from dataclasses import dataclass

from e3nn.o3 import Irrep

from backbones.activations import SILU_GAIN
from backbones.kernels import Rows

TANH_GAIN = 1.5925374197  # 1 / √E[tanh(z)²] for a standard normal z


@dataclass(frozen=True)
class GateFormula:
    """silu(s) for the scalars, tanh(p) for pseudoscalars, and silu(g) x for each tensor x, all at unit variance.

    Operands are named by irrep. The input "0e" holds s, then a gate g for each irrep of degree ≥ 1.
    """

    others: tuple[Irrep, ...]  # the irreps besides 0e

    def __call__(self, rows: Rows) -> None:
        tensors = [irrep for irrep in self.others if irrep.l > 0]
        scalars, *gates = rows.silu(rows.read("0e", (1 + len(tensors), 1, 1))) * SILU_GAIN
        rows.add("0e", scalars)
        for irrep in self.others:
            block = rows.read(str(irrep), (irrep.dim, 1))
            if irrep.l > 0:
                rows.add(str(irrep), block * gates[tensors.index(irrep)])
            else:  # a pseudoscalar needs an odd function
                rows.add(str(irrep), rows.tanh(block) * TANH_GAIN)
