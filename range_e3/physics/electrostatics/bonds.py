"""What neighbours do to each other: pass charge, and raise dipoles. It needs scalars only, so it suits any backbone."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones import Edges
from backbones.kernels import SHARED, Block, Kernel, Rows
from backbones.linear import Affine

CHANNELS = 16
RADIAL_TERMS = 6
GAIN = 0.1 / CHANNELS**0.5  # e, and e Å


@dataclass(frozen=True)
class BondFormula:
    """A row is a pair from atom i to atom j. Each atom has the features a, b, d and e, and channels are summed.

        t_ij = R(r) (a_i b_j - a_j b_i)       the charge that i gains and j loses
        u_i  = R'(r) d_i e_j r_ij / r         what j adds to the dipole of i

    With x = r / cutoff, each radial function is (1 - x)³ Σ_n w_n T_n(2 x - 1), in Chebyshev's polynomials.
    """

    cutoff: float
    dipoles: bool

    def __call__(self, rows: Rows) -> None:
        kinds = 2 if self.dipoles else 1
        vector = rows.read("vectors", (3,), channelwise=False)
        squared = (vector * vector).sum(0)
        inverse = rows.apply("rsqrt", squared)
        radial = self._radial(rows, squared * inverse * (1 / self.cutoff), kinds)
        of_i = rows.read("features", (kinds, 2), at="first")
        of_j = rows.read("features", (kinds, 2), at="second")

        passed = radial[0] * (of_i[0, 0] * of_j[0, 1] - of_j[0, 0] * of_i[0, 1])
        rows.add("charges", rows.stack([passed]), at="first", channelwise=False)
        rows.add("charges", rows.stack([passed * -1]), at="second", channelwise=False)
        rows.add("passed", rows.stack([passed]), channelwise=False)
        if self.dipoles:
            along = radial[1] * inverse
            rows.add("dipoles", vector * (along * of_i[1, 0] * of_j[1, 1]), at="first", channelwise=False)
            rows.add("dipoles", vector * (along * of_j[1, 0] * of_i[1, 1] * -1), at="second", channelwise=False)

    def _radial(self, rows: Rows, x: Block, kinds: int) -> Block:  # [kinds]
        weights = rows.read("radial_weights", (RADIAL_TERMS, kinds), at=SHARED)
        y = x * 2 - 1
        previous, current = 1, y
        series = weights[0]
        for weight in weights[1:]:
            series = series + weight * current
            previous, current = current, y * current * 2 - previous
        inside = rows.apply("relu", 1 - x)
        return series * (inside * inside * inside * GAIN)


class BondSources(NamedTuple):
    """The charges of any fragment sum to zero."""

    passed: Tensor  # [pairs, 1] t_ij, e
    charges: Tensor  # [atoms, 1] Σ_j t_ij
    dipoles: Tensor  # [atoms, 3] e Å


class Bonds(nn.Module):
    """`BondFormula`, from atoms with `channels` scalars. Without `dipoles`, those are zero."""

    def __init__(self, channels: int, cutoff: float, dipoles: bool, start: float) -> None:
        super().__init__()
        kinds = 2 if dipoles else 1
        self.features = Affine(channels, kinds * 2 * CHANNELS)
        self.radial_weights = nn.Parameter(start * torch.randn(RADIAL_TERMS, kinds * CHANNELS))
        self.kernel = Kernel(BondFormula(cutoff, dipoles), CHANNELS)

    def forward(self, scalars: Tensor, edges: Edges) -> BondSources:  # [atoms, channels]
        found = self.kernel(
            len(scalars),
            vectors=edges.vectors,
            features=self.features(scalars),
            radial_weights=self.radial_weights[None],
            first=edges.first,
            second=edges.second,
        )
        dipoles = found["dipoles"] if "dipoles" in found else scalars.new_zeros(len(scalars), 3)
        return BondSources(found["passed"], found["charges"], dipoles)
