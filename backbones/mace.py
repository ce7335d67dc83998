"""MACE (Batatia, Kovács, Simm, Ortner, Csányi, NeurIPS 2022)."""

from collections.abc import Sequence

from e3nn.o3 import Irrep, Irreps
from torch import Tensor, nn

from backbones.base import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.layers.contraction import SymmetricContraction
from backbones.layers.embedding import Context, Embedding
from backbones.layers.geometry import PairGeometry
from backbones.layers.interaction import Interaction
from backbones.linear import ElementLinear, IrrepsLinear, add_features, perceptron


class MaceLayer(nn.Module):
    def __init__(
        self,
        elements: int,
        sources: Sequence[Irrep],
        interaction: Interaction,
        contraction: SymmetricContraction,
        residual: bool,
    ) -> None:
        super().__init__()
        channels = contraction.kernel.channels
        targets = dict.fromkeys(contraction.targets, channels)
        self.interaction, self.contraction = interaction, contraction
        self.linear = IrrepsLinear(targets, targets)
        self.residual, basis = residual, dict.fromkeys(contraction.sources, channels)
        # Without a residual connection, the element's own weights act on the atomic basis.
        self.skip = ElementLinear(
            elements, *((dict.fromkeys(sources, channels), targets) if residual else (basis, basis))
        )

    def forward(self, h: Features, context: Context) -> LayerOutput:
        A = self.interaction(h, context)  # the atomic basis
        if not self.residual:
            A = self.skip(A, context.elements)
        m = self.contraction(A, context.species)  # the message: weighted products of A
        h = add_features(self.linear(m), self.skip(h, context.elements) if self.residual else {})
        return LayerOutput(h, {irrep: value for irrep, value in A.items() if irrep.l > 0})


class Mace(Backbone):
    def __init__(
        self,
        *,
        elements: int,
        conditions: int,
        cutoff: float,
        mean_neighbours: float,
        channels: int = 128,
        layers: int = 2,
        hidden_degree: int = 1,
        edge_degree: int = 3,
        correlation: int = 3,
        radial_functions: int = 8,
        radial_widths: Sequence[int] = (64, 64, 64),
        envelope_power: int = 5,
        readout_channels: int = 16,
        first_residual: bool = True,
    ) -> None:
        super().__init__()
        geometry = PairGeometry(edge_degree, radial_functions, envelope_power)
        self.embedding = Embedding(elements, conditions, channels, cutoff, geometry, (2 / cutoff) ** 0.5 / cutoff)
        self.layers, self.readouts = nn.ModuleList(), nn.ModuleList()
        self.layer_irreps, self.environment_irreps = [], []
        sources, widths = [SCALAR], [radial_functions, *radial_widths]
        hidden_degree = min(hidden_degree, 2 * edge_degree)  # no higher degree can couple back into the basis
        for layer in range(layers):
            last = layer == layers - 1
            contraction = SymmetricContraction(
                elements, channels, edge_degree, correlation, 0 if last else hidden_degree
            )
            basis = dict.fromkeys(contraction.sources, channels)
            interaction = Interaction(sources, basis, channels, edge_degree, widths, 1 / mean_neighbours)
            self.layers.append(MaceLayer(elements, sources, interaction, contraction, first_residual or layer > 0))
            self.readouts.append(perceptron([channels, readout_channels, 1] if last else [channels, 1]))
            sources = contraction.targets
            self.layer_irreps.append(Irreps([(channels, irrep) for irrep in sources]))
            self.environment_irreps.append(Irreps([(channels, irrep) for irrep in basis if irrep.l > 0]))

    def embed(self, species: Tensor, edges: Edges, conditions: Tensor) -> tuple[Features, Context]:
        return self.embedding(species, edges, conditions)

    def interact(self, layer: int, features: Features, context: Context) -> LayerOutput:
        return self.layers[layer](features, context)

    def readout(self, layer: int, features: Features) -> Tensor:
        return self.readouts[layer](features[SCALAR].flatten(1)).flatten()

    def radial_networks(self) -> list[str]:
        return [f"layers.{layer}.interaction.radial" for layer in range(self.num_layers)]
