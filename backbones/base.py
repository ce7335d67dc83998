"""What a force field asks of a local network."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

from e3nn.o3 import Irrep, Irreps
from torch import Tensor, nn

SCALAR, VECTOR = Irrep("0e"), Irrep("1o")

Features: TypeAlias = dict[Irrep, Tensor]
"""One tensor [atoms, 2 l + 1, channels] for each irrep, in e3nn's basis. Kept apart, none is ever sliced or joined."""


class Edges(NamedTuple):
    """Each pair within the cutoff, once. Messages pass both ways."""

    first: Tensor  # [pairs]
    second: Tensor  # [pairs]
    vectors: Tensor  # [pairs, 3] Å, from first to second


class LayerOutput(NamedTuple):
    """What one round of messages gives."""

    features: Features
    environment: Features
    """The layer's neighbour sum of degree ≥ 1, before contraction or gating."""


class Backbone(nn.Module, ABC):
    """A local network. docs/new-backbone.md has an example and the whole contract.

    Its constructor takes its options, of which `layers` must be one, and any of these keywords:

        elements: how many the model knows.
        atomic_numbers: of those elements, in the order that `species` counts.
        conditions: how many inputs of a whole structure `embed` gets, 0 to 2.
        cutoff: in Å.
        mean_neighbours: of an atom in the training data, by which to scale a sum over pairs.
    """

    layer_irreps: list[Irreps]
    """The features that each layer returns. All have as many even scalars as the embedding."""
    environment_irreps: list[Irreps]
    """The environment that each layer returns."""

    @property
    def num_layers(self) -> int:
        return len(self.layer_irreps)

    @abstractmethod
    def embed(
        self,
        species: Tensor,  # [atoms] position in the model's list of elements
        edges: Edges,
        conditions: Tensor,  # [atoms, conditions] total charge and spin, as far as the model uses them
    ) -> tuple[Features, Any]:
        """The first features, and a context that every layer gets back."""

    @abstractmethod
    def interact(self, layer: int, features: Features, context: Any) -> LayerOutput:
        """One round of messages."""

    @abstractmethod
    def readout(self, layer: int, features: Features) -> Tensor | float:  # [atoms]
        """This layer's share of each atom's energy, of order one; 0 if it has none."""

    def radial_networks(self) -> list[str]:
        """The submodules that tables can replace: all that read the radial basis, each through a `PairKernel`."""
        return []


def natural_irreps(degree: int) -> list[Irrep]:
    """0e, 1o, 2e, ...: the irreps of the spherical harmonics."""
    return [Irrep(l, (-1) ** l) for l in range(degree + 1)]
