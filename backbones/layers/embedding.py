"""The inputs of a network: element features, harmonics and a radial basis."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones.base import SCALAR, Edges, Features
from backbones.kernels import Kernel
from backbones.layers.geometry import Geometry
from backbones.layers.pairs import PairInputs
from backbones.layers.spline import SUPPORT, SplineGeometry
from backbones.linear import Elements

FEW_ELEMENTS = 4


class Context(NamedTuple):
    species: Tensor  # [atoms]
    elements: Elements
    pairs: PairInputs


class Embedding(nn.Module):
    def __init__(
        self, elements: int, conditions: int, channels: int, cutoff: float, geometry: Geometry, radial_gain: float = 1.0
    ) -> None:
        super().__init__()
        # Each element has a vector, and one more for each condition, which that condition's value multiplies.
        self.weight = nn.Parameter(torch.randn(elements, 1 + conditions, channels))
        self.cutoff, self.exact, self.radial_gain = cutoff, geometry, radial_gain
        self.geometry, self.splines = Kernel(geometry), Kernel(SplineGeometry(geometry.degree, SUPPORT, geometry))
        self.intervals = 0  # of the tables, once they have replaced the radial networks

    def forward(
        self,
        species: Tensor,  # [atoms]
        edges: Edges,
        conditions: Tensor,  # [atoms, conditions]
    ) -> tuple[Features, Context]:
        count = len(self.weight)
        kept = species.unique() if species.is_cpu and count > FEW_ELEMENTS else None  # a GPU would wait for it
        listed = torch.arange(count, device=species.device) if kept is None else kept
        elements = Elements((species[:, None] == listed).to(self.weight.dtype), kept, count)
        factors = nn.functional.pad(conditions, (1, 0), value=1.0) / count**0.5
        scalars = (elements.one_hot[:, :, None] * factors[:, None]).flatten(1) @ elements.pick(
            self.weight.flatten(0, 1)
        )
        return {SCALAR: scalars[:, None]}, Context(species, elements, self._pairs(edges))

    def _pairs(self, edges: Edges) -> PairInputs:
        vectors = edges.vectors / self.cutoff
        if not self.intervals:
            geometry = self.geometry(vectors=vectors)
            return PairInputs(edges.first, edges.second, geometry["harmonics"], geometry["basis"] * self.radial_gain)
        interval = (vectors.detach().norm(dim=1) * self.intervals).long().clamp(0, self.intervals - 1)
        place = nn.functional.pad(interval[:, None].to(vectors.dtype), (0, 1), value=self.intervals)
        geometry = self.splines(vectors=vectors, place=place)
        rows = interval + torch.arange(SUPPORT, device=interval.device)[:, None]
        return PairInputs(edges.first, edges.second, geometry["harmonics"], geometry["basis"], rows.unbind())
