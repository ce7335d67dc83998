"""A learned count of an atom's neighbours, by which MACE's later models divide their messages."""

from dataclasses import dataclass

from torch import Tensor, nn

from backbones.kernels import Rows
from backbones.layers.pairs import BOTH_WAYS, PairInputs, PairKernel, Way


@dataclass(frozen=True)
class DensityFormula:
    """The formula of `Density`. A row is a pair."""

    harmonics: int  # components of that input
    ways: tuple[Way, ...]

    def __call__(self, rows: Rows) -> None:
        radial = rows.read("radial")
        envelope = rows.read("harmonics", (self.harmonics,), channelwise=False)[0]
        share = rows.tanh(radial * radial) * envelope
        for way in self.ways:
            rows.add("density", share, at=way.receiver)


class Density(nn.Module):
    """ρ_i = Σ_j tanh(f(r_ij)²) Y_0. Y_0 is the envelope where the harmonics carry it, and otherwise 1.

    Args:
        radial: The network f, with one output.
        harmonics_degree: That of the pairs' harmonics.
        ways: The messages that each pair sends.
    """

    def __init__(self, radial: nn.Module, harmonics_degree: int, ways: tuple[Way, ...] = BOTH_WAYS) -> None:
        super().__init__()
        self.radial = radial
        self.kernel = PairKernel(DensityFormula((harmonics_degree + 1) ** 2, ways), channels=1)

    def forward(self, pairs: PairInputs, atoms: int) -> Tensor:  # [atoms, 1, 1]
        return self.kernel(self.radial, pairs, atoms)["density"][:, None]
