"""NequIP (Batzner et al., Nat. Commun. 2022): gated equivariant convolutions."""

from collections.abc import Sequence

from e3nn.o3 import Irrep, Irreps
from torch import Tensor, nn

from backbones.base import SCALAR, Backbone, Edges, Features, LayerOutput, natural_irreps
from backbones.kernels import Kernel
from backbones.layers.convolution import convolution_paths
from backbones.layers.embedding import Context, Embedding
from backbones.layers.gate import GateFormula
from backbones.layers.geometry import PairGeometry
from backbones.layers.interaction import Interaction
from backbones.linear import ElementLinear, Linear, add_features


class NequipLayer(nn.Module):
    def __init__(
        self,
        elements: int,
        sources: Sequence[Irrep],
        targets: Sequence[Irrep],
        channels: int,
        edge_degree: int,
        radial_widths: Sequence[int],
        mean_neighbours: float,
    ) -> None:
        super().__init__()
        others = tuple(irrep for irrep in targets if irrep != SCALAR)
        gates = sum(irrep.l > 0 for irrep in others)
        ungated = {SCALAR: (1 + gates) * channels} | dict.fromkeys(others, channels)
        self.targets = list(ungated)
        self.interaction = Interaction(sources, ungated, channels, edge_degree, radial_widths, mean_neighbours**-0.5)
        self.skip = ElementLinear(elements, dict.fromkeys(sources, channels), ungated)
        self.gate = Kernel(GateFormula(others), channels)

    def forward(self, features: Features, context: Context) -> LayerOutput:
        messages = self.interaction(features, context)
        ungated = add_features(messages, self.skip(features, context.elements))
        gated = self.gate(**{str(irrep): ungated[irrep] for irrep in self.targets})
        environment = {irrep: value for irrep, value in messages.items() if irrep.l > 0}
        return LayerOutput({irrep: gated[str(irrep)] for irrep in self.targets}, environment)


def useful_irreps(hidden: Sequence[Irrep], layers: int, edge_degree: int) -> list[list[Irrep]]:
    """For the input and each layer, the irreps that the input can fill and that can reach the final scalars."""
    irreps = [[SCALAR]]
    for _ in range(layers - 1):
        irreps.append(sorted({path.target for path in convolution_paths(irreps[-1], edge_degree, hidden)}))
    irreps.append([SCALAR])
    for layer in reversed(range(1, layers)):
        irreps[layer] = sorted(
            {path.source for path in convolution_paths(irreps[layer], edge_degree, irreps[layer + 1])}
        )
    return irreps


class Nequip(Backbone):
    """With `parity`, each degree has an even and an odd irrep; without, only that of the spherical harmonics."""

    def __init__(
        self,
        *,
        elements: int,
        conditions: int,
        cutoff: float,
        mean_neighbours: float,
        channels: int = 32,
        layers: int = 4,
        hidden_degree: int = 2,
        edge_degree: int = 2,
        parity: bool = False,
        radial_functions: int = 8,
        radial_widths: Sequence[int] = (64, 64),
        envelope_power: int = 6,
    ) -> None:
        super().__init__()
        geometry = PairGeometry(edge_degree, radial_functions, envelope_power)
        self.embedding = Embedding(elements, conditions, channels, cutoff, geometry, 0.5)
        hidden = list(Irrep.iterator(hidden_degree)) if parity else natural_irreps(hidden_degree)
        irreps, widths = useful_irreps(hidden, layers, edge_degree), [radial_functions, *radial_widths]
        self.layers = nn.ModuleList(
            NequipLayer(elements, irreps[layer], irreps[layer + 1], channels, edge_degree, widths, mean_neighbours)
            for layer in range(layers)
        )
        self.output = Linear(channels, 1)
        self.layer_irreps = [Irreps([(channels, irrep) for irrep in targets]) for targets in irreps[1:]]
        self.environment_irreps = [irreps.filter(drop="0e + 0o") for irreps in self.layer_irreps]

    def embed(self, species: Tensor, edges: Edges, conditions: Tensor) -> tuple[Features, Context]:
        return self.embedding(species, edges, conditions)

    def interact(self, layer: int, features: Features, context: Context) -> LayerOutput:
        return self.layers[layer](features, context)

    def readout(self, layer: int, features: Features) -> Tensor | float:
        return self.output(features[SCALAR]).flatten() if layer == self.num_layers - 1 else 0.0

    def radial_networks(self) -> list[str]:
        return [f"layers.{layer}.interaction.radial" for layer in range(self.num_layers)]
