"""The message step that MACE and NequIP share: mix channels, convolve, mix paths."""

from collections.abc import Mapping, Sequence

from e3nn.o3 import Irrep
from torch import nn

from backbones.base import Features
from backbones.layers.convolution import Convolution, convolution_paths
from backbones.layers.embedding import Context
from backbones.linear import IrrepsLinear, perceptron


class Interaction(nn.Module):
    def __init__(
        self,
        sources: Sequence[Irrep],
        targets: Mapping[Irrep, int],  # channels of each
        channels: int,
        edge_degree: int,
        radial_widths: Sequence[int],  # the radial basis, then the hidden layers
        gain: float,  # offsets the number of neighbours
    ) -> None:
        super().__init__()
        self.convolution = Convolution(convolution_paths(sources, edge_degree, targets), channels, edge_degree)
        used = dict.fromkeys(self.convolution.sources, channels)
        self.before = IrrepsLinear(used, used)
        self.radial = perceptron([*radial_widths, self.convolution.radial_weights])
        self.after = IrrepsLinear(self.convolution.output_channels, targets, gain)

    def forward(self, features: Features, context: Context) -> Features:
        return self.after(self.convolution(self.before(features), self.radial, context.pairs))
