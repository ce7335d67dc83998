"""SiLU at unit variance. Fused, its second derivative takes one pass over memory where autograd takes a dozen."""

from dataclasses import dataclass

from torch import Tensor, nn

from backbones.kernels import Kernel, Rows

SILU_GAIN = 1.6765324703  # 1 / √E[silu(z)²] for a standard normal z


@dataclass(frozen=True)
class SiluFormula:
    """The formula of `Silu`."""

    def __call__(self, rows: Rows) -> None:
        rows.add("activated", rows.silu(rows.read("values")) * SILU_GAIN)


class Silu(nn.Module):
    """SILU_GAIN · x σ(x), on rows of `channels` numbers."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.kernel = Kernel(SiluFormula(), channels)

    def forward(self, values: Tensor) -> Tensor:  # [rows, channels]
        return self.kernel(values=values)["activated"]
