"""Nonlinearities. Fused, their second derivatives take one pass over memory where autograd takes a dozen."""

from dataclasses import dataclass

from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.kernels.formula import Rows
from backbones.kernels.kernel import Kernel

# 1 / sqrt(E[f(z)²]) for a standard normal z: these factors keep activations at unit variance.
SILU_GAIN = 1.6765324703
TANH_GAIN = 1.5925374197


@dataclass(frozen=True)
class SiluFormula:
    def __call__(self, rows: Rows) -> None:
        rows.add("activated", rows.silu(rows.read("values")) * SILU_GAIN)


class Silu(nn.Module):
    """SiLU, scaled to unit variance."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.kernel = Kernel(SiluFormula(), channels)

    def forward(self, values: Tensor) -> Tensor:  # [rows, channels]
        return self.kernel(values=values)["activated"]


@dataclass(frozen=True)
class GateFormula:
    """NequIP's gate. Operands are named by irrep; "0e" holds the even scalars, then a gate for each degree ≥ 1."""

    others: tuple[Irrep, ...]

    def __call__(self, rows: Rows) -> None:
        gates = sum(irrep.l > 0 for irrep in self.others)
        scalars = iter(rows.silu(rows.read("0e", (1 + gates, 1, 1))) * SILU_GAIN)
        rows.add("0e", next(scalars))
        for irrep in self.others:
            block = rows.read(str(irrep), (irrep.dim, 1))
            if irrep.l > 0:
                rows.add(str(irrep), block * next(scalars))
            else:  # a pseudoscalar needs an odd function
                rows.add(str(irrep), rows.tanh(block) * TANH_GAIN)
