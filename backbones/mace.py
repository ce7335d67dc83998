"""MACE (Batatia, Kovács, Simm, Ortner, Csányi, NeurIPS 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from e3nn.o3 import Irrep, Irreps
from torch import Tensor, nn

from backbones.base import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.layers.contraction import SymmetricContraction
from backbones.layers.embedding import Context, Embedding
from backbones.layers.geometry import PairGeometry
from backbones.layers.interaction import Interaction
from backbones.linear import ElementLinear, IrrepsLinear, add_features, perceptron
from backbones.options import BasisSize, Channels, Degree, EnvelopePower, Layers, Options, Widths, Within


@dataclass(frozen=True, kw_only=True)
class MaceOptions(Options):
    """The sizes of MACE."""

    channels: Channels = 128
    """Channels of each irrep."""
    layers: Layers = 2
    """Rounds of messages."""
    hidden_degree: Degree = 1
    """Highest degree of an atom's features."""
    edge_degree: Degree = 3
    """Highest degree of the spherical harmonics."""
    correlation: Annotated[int, Within(1, 3)] = 3
    """Most factors in a product of the atomic basis."""
    radial_functions: BasisSize = 8
    """Basis functions of a pair's distance."""
    radial_widths: Widths = (64, 64, 64)
    """Hidden layers of the radial network."""
    envelope_power: EnvelopePower = 5
    """Power p of the polynomial cutoff."""
    readout_channels: Channels = 16
    """Hidden channels of the last readout."""
    first_residual: bool = True
    """A residual connection in the first layer too. Without, an element's weights mix its atomic basis."""

    def idle(self) -> list[str]:
        """The last layer returns scalars only."""
        return ["hidden_degree"] if self.layers == 1 else []


class MaceLayer(nn.Module):
    """One round of messages, from features h with the irreps `sources` to features up to `degree`.

        A_i = W Σ_j R(|r_ij|) (W h_j ⊗ Y(r_ij)) / mean_neighbours    the atomic basis
        m_i = Σ_p w_z(i),p B_p(A_i)                                  weighted products of A
        h_i ← W m_i + W_z(i) h_i

    Without `residual`, the last term is left out, and A_i ← W_z(i) A_i takes its place.
    """

    def __init__(
        self,
        options: MaceOptions,
        *,
        elements: int,
        mean_neighbours: float,
        sources: Sequence[Irrep],
        degree: int,
        residual: bool,
    ) -> None:
        super().__init__()
        channels, edge_degree = options.channels, options.edge_degree
        contraction = SymmetricContraction(elements, channels, edge_degree, options.correlation, degree)
        inputs = dict.fromkeys(sources, channels)
        basis = dict.fromkeys(contraction.sources, channels)
        outputs = dict.fromkeys(contraction.targets, channels)
        widths = [options.radial_functions, *options.radial_widths]

        self.interaction = Interaction(sources, basis, channels, edge_degree, widths, gain=1 / mean_neighbours)
        self.contraction = contraction
        self.linear = IrrepsLinear(outputs, outputs)
        self.skip = ElementLinear(elements, inputs, outputs) if residual else ElementLinear(elements, basis, basis)
        self.residual = residual

    def forward(self, h: Features, context: Context) -> LayerOutput:
        A = self.interaction(h, context)
        if not self.residual:
            A = self.skip(A, context.elements)
        updated = self.linear(self.contraction(A, context.species))
        if self.residual:
            updated = add_features(updated, self.skip(h, context.elements))
        return LayerOutput(updated, environment={irrep: value for irrep, value in A.items() if irrep.l > 0})


class Mace(Backbone):
    """E_i is a sum over the layers: linear in the scalars of each, and a perceptron of those of the last.

    The radial basis is √(2 / cutoff) sin(n π r / cutoff) / r, times the polynomial cutoff.
    """

    def __init__(
        self, options: MaceOptions, *, elements: int, conditions: int, cutoff: float, mean_neighbours: float
    ) -> None:
        super().__init__()
        channels = options.channels
        geometry = PairGeometry(options.edge_degree, options.radial_functions, options.envelope_power)
        radial_gain = (2 / cutoff) ** 0.5 / cutoff
        self.embedding = Embedding(elements, conditions, channels, cutoff, geometry, radial_gain)
        self.layers, self.readouts = nn.ModuleList(), nn.ModuleList()
        self.layer_irreps, self.environment_irreps = [], []

        # No higher degree can couple back into the basis.
        hidden_degree = min(options.hidden_degree, 2 * options.edge_degree)
        sources = [SCALAR]
        for number in range(options.layers):
            last = number == options.layers - 1
            layer = MaceLayer(
                options,
                elements=elements,
                mean_neighbours=mean_neighbours,
                sources=sources,
                degree=0 if last else hidden_degree,
                residual=options.first_residual or number > 0,
            )
            self.layers.append(layer)
            self.readouts.append(perceptron([channels, options.readout_channels, 1] if last else [channels, 1]))
            basis, sources = layer.contraction.sources, layer.contraction.targets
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
