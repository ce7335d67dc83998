"""The inputs of a network: element features, harmonics and a radial basis."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from backbones.base import SCALAR, Edges, Features
from backbones.kernels import Kernel
from backbones.layers.geometry import Geometry
from backbones.layers.pairs import PairInputs
from backbones.layers.spline import SUPPORT, SplineGeometry
from backbones.linear import Elements

FEW_ELEMENTS = 4  # with more, it pays to leave out those that a batch lacks


class Context(NamedTuple):
    """What every layer of a built-in backbone gets."""

    species: Tensor  # [atoms] position in the model's list of elements
    elements: Elements
    pairs: PairInputs


class Embedding(nn.Module):
    """h_i = (W_z(i),0 + Σ_k c_k W_z(i),k) / √elements, for the conditions c, and the geometry of each pair.

    Args:
        elements: How many the model knows.
        conditions: How many inputs a whole structure has: its total charge and spin, as far as they are used.
        channels: Of h.
        cutoff: In Å.
        geometry: Gives the harmonics and the radial basis.
        radial_gain: A factor of that basis.
    """

    def __init__(
        self, elements: int, conditions: int, channels: int, cutoff: float, geometry: Geometry, radial_gain: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(elements, 1 + conditions, channels))
        self.cutoff, self.geometry, self.radial_gain = cutoff, geometry, radial_gain
        self.exact = Kernel(geometry)
        self.tabulated = Kernel(SplineGeometry(geometry.degree, SUPPORT, geometry))
        self.intervals = 0  # of the tables, once they have replaced the radial networks

    def forward(
        self,
        species: Tensor,  # [atoms]
        edges: Edges,
        conditions: Tensor,  # [atoms, conditions]
    ) -> tuple[Features, Context]:
        elements = self._elements(species)
        factors = pad(conditions, (1, 0), value=1.0) / elements.listed**0.5  # [atoms, 1 + conditions]
        spread = (elements.one_hot[:, :, None] * factors[:, None]).flatten(1)
        scalars = spread @ elements.pick(self.weight.flatten(0, 1))
        pairs = self._tabulated_pairs(edges) if self.intervals else self._exact_pairs(edges)
        return {SCALAR: scalars[:, None]}, Context(species, elements, pairs)

    def _elements(self, species: Tensor) -> Elements:
        listed = len(self.weight)
        if listed > FEW_ELEMENTS and species.is_cpu:  # the host would wait for a GPU's `unique`
            kept = columns = species.unique()
        else:
            kept, columns = None, torch.arange(listed, device=species.device)
        one_hot = (species[:, None] == columns).to(self.weight.dtype)
        return Elements(one_hot, kept, listed)

    def _exact_pairs(self, edges: Edges) -> PairInputs:
        found = self.exact(vectors=edges.vectors / self.cutoff)
        return PairInputs(edges.first, edges.second, found["harmonics"], found["basis"] * self.radial_gain)

    def _tabulated_pairs(self, edges: Edges) -> PairInputs:
        vectors = edges.vectors / self.cutoff
        lengths = vectors.detach().norm(dim=1)
        interval = (lengths * self.intervals).long().clamp(0, self.intervals - 1)
        place = pad(interval[:, None].to(vectors.dtype), (0, 1), value=self.intervals)
        found = self.tabulated(vectors=vectors, place=place)
        table_rows = interval + torch.arange(SUPPORT, device=interval.device)[:, None]  # [SUPPORT, pairs]
        return PairInputs(edges.first, edges.second, found["harmonics"], found["basis"], table_rows.unbind())
