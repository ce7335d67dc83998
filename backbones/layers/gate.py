"""NequIP's equivariant nonlinearity."""

from dataclasses import dataclass

from e3nn.o3 import Irrep

from backbones.activations import SILU_GAIN
from backbones.kernels import Rows

TANH_GAIN = 1.5925374197  # 1 / √E[tanh(z)²] for a standard normal z
SIGMOID_GAIN = 1.8462285453  # 1 / √E[σ(z)²]


@dataclass(frozen=True)
class GateFormula:
    """silu(s) for the scalars, tanh(p) for pseudoscalars, and silu(g) x for each tensor x, all at unit variance.

    Operands are named by irrep. The input "0e" holds s, then a gate g for each irrep of degree ≥ 1.
    """

    others: tuple[Irrep, ...]  # the irreps besides 0e
    sigmoid_gates: bool = False  # σ(g) in place of silu(g)

    def __call__(self, rows: Rows) -> None:
        tensors = [irrep for irrep in self.others if irrep.l > 0]
        inputs = rows.read("0e", (1 + len(tensors), 1, 1))
        scalars, *gates = rows.silu(inputs) * SILU_GAIN
        if self.sigmoid_gates:
            gates = [rows.apply("sigmoid", gate) * SIGMOID_GAIN for gate in inputs[1:]]
        rows.add("0e", scalars)
        for irrep in self.others:
            block = rows.read(str(irrep), (irrep.dim, 1))
            if irrep.l > 0:
                rows.add(str(irrep), block * gates[tensors.index(irrep)])
            else:  # a pseudoscalar needs an odd function
                rows.add(str(irrep), rows.tanh(block) * TANH_GAIN)
