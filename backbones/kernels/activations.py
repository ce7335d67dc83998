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
        rows.add(0, rows.silu(rows.read(0, (1,))) * SILU_GAIN)


class Silu(nn.Module):
    """SiLU, scaled to unit variance."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.kernel = Kernel(SiluFormula(), channels)

    def forward(self, values: Tensor) -> Tensor:  # [rows, channels]
        return self.kernel([values], [values.shape])[0]


@dataclass(frozen=True)
class GateFormula:
    """NequIP's gate. The first input holds the even scalars, then one gate for each irrep of degree ≥ 1."""

    others: tuple[Irrep, ...]

    def __call__(self, rows: Rows) -> None:
        scalars = iter(rows.silu(rows.read(0, (1 + sum(irrep.l > 0 for irrep in self.others),))) * SILU_GAIN)
        rows.add(0, next(scalars))
        for slot, irrep in enumerate(self.others, start=1):
            block = rows.read(slot, (irrep.dim,))
            if irrep.l > 0:
                rows.add(slot, block * next(scalars))
            else:  # a pseudoscalar needs an odd function: tanh x = 2 sigmoid(2 x) - 1
                rows.add(slot, (rows.apply("sigmoid", block * 2) * 2 - 1) * TANH_GAIN)
