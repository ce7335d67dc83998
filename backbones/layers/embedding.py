"""The inputs of a network: element features, harmonics and a radial basis."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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

_most_elements: ContextVar[int | None] = ContextVar("most_elements", default=None)


@contextmanager
def at_most_elements(count: int) -> Iterator[None]:
    """Promise every `Embedding` that its atoms are of no more elements. Counting them would make a GPU's host wait."""
    token = _most_elements.set(count)
    try:
        yield
    finally:
        _most_elements.reset(token)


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

    one_hots: Tensor  # [elements, elements]
    row_offsets: Tensor  # [SUPPORT, 1] from an interval to the rows of a table that it touches

    def __init__(
        self, elements: int, conditions: int, channels: int, cutoff: float, geometry: Geometry, radial_gain: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(elements, 1 + conditions, channels))
        self.cutoff, self.geometry, self.radial_gain = cutoff, geometry, radial_gain
        self.exact = Kernel(geometry)
        self.tabulated = Kernel(SplineGeometry(geometry.degree, SUPPORT, geometry))
        self.intervals = 0  # of the tables, once they have replaced the radial networks
        self.register_buffer("one_hots", torch.eye(elements), persistent=False)
        self.register_buffer("row_offsets", torch.arange(SUPPORT)[:, None], persistent=False)

    def forward(
        self,
        species: Tensor,  # [atoms]
        edges: Edges,
        conditions: Tensor,  # [atoms, conditions]
    ) -> tuple[Features, Context]:
        elements = self._elements(species)
        if conditions.shape[1]:
            factors = pad(conditions, (1, 0), value=1.0) / elements.listed**0.5  # [atoms, 1 + conditions]
            spread = (elements.one_hot[:, :, None] * factors[:, None]).flatten(1)
        else:
            spread = elements.one_hot / elements.listed**0.5
        scalars = spread @ elements.pick(self.weight.flatten(0, 1))
        pairs = self._tabulated_pairs(edges) if self.intervals else self._exact_pairs(edges)
        return {SCALAR: scalars[:, None]}, Context(species, elements, pairs)

    def _elements(self, species: Tensor) -> Elements:
        kept = self._kept(species)
        one_hots = self.one_hots if kept is None else self.one_hots.index_select(1, kept)
        return Elements(one_hots.index_select(0, species), kept, listed=len(self.weight))

    def _kept(self, species: Tensor) -> Tensor | None:  # as in `Elements`
        listed, most = len(self.weight), _most_elements.get()
        if species.is_cpu:
            return species.unique() if listed > FEW_ELEMENTS else None
        if most is None or most >= listed:
            return None
        is_present = self.one_hots.new_zeros(listed).index_fill_(0, species, 1)
        return is_present.topk(most, sorted=False).indices  # absent elements fill it up

    def _exact_pairs(self, edges: Edges) -> PairInputs:
        found = self.exact(vectors=edges.vectors / self.cutoff)
        return PairInputs(edges.first, edges.second, found["harmonics"], found["basis"] * self.radial_gain)

    def _tabulated_pairs(self, edges: Edges) -> PairInputs:
        vectors = edges.vectors / self.cutoff
        lengths = vectors.detach().norm(dim=1)
        interval = (lengths * self.intervals).long().clamp(0, self.intervals - 1)
        place = pad(interval[:, None].to(vectors.dtype), (0, 1), value=self.intervals)
        found = self.tabulated(vectors=vectors, place=place)
        table_rows = interval + self.row_offsets  # [SUPPORT, pairs]
        return PairInputs(edges.first, edges.second, found["harmonics"], found["basis"], table_rows.unbind())
