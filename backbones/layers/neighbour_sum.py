"""An environment for layers that have none of some degree."""

from collections.abc import Sequence

from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.base import SCALAR, Edges, Features
from backbones.kernels import Kernel
from backbones.layers.convolution import Convolution, convolution_paths
from backbones.layers.geometry import PairGeometry
from backbones.layers.pairs import PairInputs
from backbones.linear import Linear

RADIAL_FUNCTIONS = 8


class NeighbourSum(nn.Module):
    """A_i^(l) = gain · Σ_j R_l(|r_ij|) (W h_j) Y_l(r_ij), with R linear in a Bessel basis.

    Args:
        inputs: Channels of the scalars h.
        channels: Of A.
        irreps: Of A. Each must be that of a spherical harmonic.
        cutoff: In Å.
        gain: Offsets the number of neighbours.
    """

    def __init__(self, inputs: int, channels: int, irreps: Sequence[Irrep], cutoff: float, gain: float) -> None:
        super().__init__()
        self.cutoff, self.degree = cutoff, max(irrep.l for irrep in irreps)
        self.geometry = Kernel(PairGeometry(self.degree, RADIAL_FUNCTIONS, envelope_power=5))
        self.convolution = Convolution(convolution_paths([SCALAR], self.degree, irreps), channels, self.degree)
        self.source = Linear(inputs, channels, gain)
        self.radial = Linear(RADIAL_FUNCTIONS, self.convolution.radial_weights)

    def forward(self, scalars: Tensor, edges: Edges) -> Features:  # [atoms, inputs]
        geometry = self.geometry(vectors=edges.vectors / self.cutoff)
        pairs = PairInputs(edges.first, edges.second, geometry["harmonics"], geometry["basis"])
        return self.convolution({SCALAR: self.source(scalars)[:, None]}, self.radial, pairs)
