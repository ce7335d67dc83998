"""The inputs of a network: element features, harmonics and a radial basis."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones.base import SCALAR, Edges, Features
from backbones.kernels import Kernel
from backbones.kernels.geometry import CosineGeometry, PairGeometry


class Context(NamedTuple):
    species: Tensor  # [atoms]
    one_hot: Tensor  # [atoms, elements]
    edges: Edges
    harmonics: Tensor  # [pairs, (degree + 1)²]
    radial_basis: Tensor  # [pairs, functions]


class Embedding(nn.Module):
    def __init__(
        self,
        elements: int,
        conditions: int,
        channels: int,
        cutoff: float,
        geometry: PairGeometry | CosineGeometry,
        radial_gain: float = 1.0,
    ) -> None:
        super().__init__()
        # Each element has a vector, and one more for each condition, which that condition's value multiplies.
        self.weight = nn.Parameter(torch.randn(elements, 1 + conditions, channels))
        self.cutoff, self.radial_gain = cutoff, radial_gain
        self.shapes = ((geometry.degree + 1) ** 2, geometry.functions)
        self.geometry = Kernel(geometry)

    def forward(
        self,
        species: Tensor,  # [atoms]
        edges: Edges,
        conditions: Tensor,  # [atoms, conditions]
    ) -> tuple[Features, Context]:
        elements = len(self.weight)
        one_hot = (species[:, None] == torch.arange(elements, device=species.device)).to(self.weight.dtype)
        factors = nn.functional.pad(conditions, (1, 0), value=1.0) / elements**0.5
        scalars = (one_hot[:, :, None] * factors[:, None]).flatten(1) @ self.weight.flatten(0, 1)
        shapes = [(len(edges.vectors), size) for size in self.shapes]
        harmonics, radial_basis = self.geometry([edges.vectors / self.cutoff], shapes)
        return {SCALAR: scalars[:, None]}, Context(species, one_hot, edges, harmonics, radial_basis * self.radial_gain)
