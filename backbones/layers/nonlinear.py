"""The message step of MACE-MH-1. Its radial networks read both elements, so the two messages of a pair differ."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from e3nn.o3 import Irrep
from torch import Tensor, nn

from backbones.activations import Silu
from backbones.base import SCALAR, Features
from backbones.kernels import Kernel
from backbones.layers.convolution import Convolution, convolution_paths
from backbones.layers.density import Density
from backbones.layers.embedding import Context
from backbones.layers.gate import GateFormula
from backbones.layers.norm import LayerNorm
from backbones.layers.pairs import ONE_WAY
from backbones.linear import Affine, IrrepsLinear, Linear, add_features

DENSITY_WIDTH = 64  # of the one hidden layer of the density's network
ELEMENT_START = 0.1  # the size of an element's first bias, so that the distance matters most at first


class ElementRadial(nn.Module):
    """A radial network whose first layer has a bias for the sender's element, and one for the receiver's.

    Each hidden layer is normalised before its SiLU. `widths` are those of the basis, the hidden layers and the output.
    """

    def __init__(self, elements: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.first = Linear(widths[0], widths[1])
        self.sender = nn.Parameter(ELEMENT_START * torch.randn(elements, widths[1]))
        self.receiver = nn.Parameter(ELEMENT_START * torch.randn(elements, widths[1]))
        self.rest = nn.Sequential()
        for inputs, outputs in pairwise(widths[1:]):
            self.rest.extend([LayerNorm(inputs), Silu(inputs), Affine(inputs, outputs)])

    def forward(
        self,
        basis: Tensor,  # [pairs, functions]
        sender: Tensor,  # [pairs] its species
        receiver: Tensor,  # [pairs]
    ) -> Tensor:  # [pairs, outputs]
        bias = self.sender.index_select(0, sender) + self.receiver.index_select(0, receiver)
        return self.rest(self.first(basis) + bias)


class NonlinearInteraction(nn.Module):
    """From features h to the atomic basis A, on a list that has each pair in both orders.

        g_i = W_before h_i
        m_i = W_after Σ_j R(|r_ij|, z_j, z_i) (g_j ⊗ Y(r_ij)) / (mean_neighbours + a + b ρ_i)
        A_i = W_output gate(m_i + W_own g_i)

    ρ is a `Density`. The `offset` a and the `slope` b are learned, from zero. Other arguments are as in `Interaction`.
    """

    def __init__(
        self,
        sources: Sequence[Irrep],
        targets: Mapping[Irrep, int],
        channels: int,
        edge_degree: int,
        radial_widths: Sequence[int],
        *,
        message_channels: int,
        elements: int,
        mean_neighbours: float,
    ) -> None:
        super().__init__()
        paths = convolution_paths(sources, edge_degree, targets)
        self.convolution = Convolution(paths, message_channels, edge_degree, ONE_WAY)
        sent = dict.fromkeys(self.convolution.sources, message_channels)
        tensors = tuple(irrep for irrep in targets if irrep != SCALAR)
        ungated = {**targets, SCALAR: (1 + len(tensors)) * channels}

        self.before = IrrepsLinear(dict.fromkeys(sent, channels), sent)
        self.radial = ElementRadial(elements, [*radial_widths, self.convolution.radial_weights])
        self.after = IrrepsLinear(self.convolution.output_channels, ungated)
        self.density = Density(ElementRadial(elements, [radial_widths[0], DENSITY_WIDTH, 1]), edge_degree, ONE_WAY)
        self.mean_neighbours = mean_neighbours
        self.offset = nn.Parameter(torch.zeros(1))
        self.slope = nn.Parameter(torch.zeros(1))
        self.own = IrrepsLinear(sent, ungated)
        self.gate = Kernel(GateFormula(tensors, sigmoid_gates=True), channels)
        self.output = IrrepsLinear(targets, targets)

    def forward(self, features: Features, context: Context) -> Features:
        sent = self.before(features)
        sums = self.after(self.convolution(sent, self.radial, context.pairs))
        density = self.density(context.pairs, atoms=len(context.species))
        share = (self.mean_neighbours + self.offset + self.slope * density).reciprocal()
        messages = {irrep: value * share for irrep, value in sums.items()}
        ungated = add_features(messages, self.own(sent))
        gated = self.gate(**{str(irrep): value for irrep, value in ungated.items()})
        return self.output({irrep: gated[str(irrep)] for irrep in ungated})
