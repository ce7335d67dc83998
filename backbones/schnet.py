"""SchNet (Schütt et al., J. Chem. Phys. 148, 241722, 2018), with the cosine cutoff that keeps it continuous."""

from math import log

from e3nn.o3 import Irreps
from torch import Tensor, nn

from backbones.base import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.layers.convolution import Convolution, Path
from backbones.layers.embedding import Context, Embedding
from backbones.layers.geometry import CosineGeometry
from backbones.linear import Affine, Linear

SOFTPLUS_GAIN = 1.8756  # 1 / sqrt(E[ssp(z)²]) for a standard normal z


class ShiftedSoftplus(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.softplus(values, threshold=40) - log(2)


def dense(inputs: int, hidden: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    return nn.Sequential(Affine(inputs, hidden, gain), ShiftedSoftplus(), Affine(hidden, outputs, SOFTPLUS_GAIN))


class SchnetLayer(nn.Module):
    def __init__(self, channels: int, radial_functions: int, mean_neighbours: float) -> None:
        super().__init__()
        self.before = Linear(channels, channels, mean_neighbours**-0.5)
        self.filter = dense(radial_functions, channels, channels, radial_functions**0.5)  # few Gaussians are on at once
        self.convolution = Convolution((Path(SCALAR, 0, SCALAR),), channels, harmonics_degree=0)
        self.after = dense(channels, channels, channels)

    def forward(self, x: Tensor, context: Context) -> Tensor:  # [atoms, 1, channels]
        summed = self.convolution({SCALAR: self.before(x)}, self.filter, context.pairs)
        return x + self.after(summed[SCALAR].flatten(1))[:, None]


class Schnet(Backbone):
    def __init__(
        self,
        *,
        elements: int,
        conditions: int,
        cutoff: float,
        mean_neighbours: float,
        channels: int = 128,
        layers: int = 3,
        radial_functions: int = 32,
    ) -> None:
        super().__init__()
        geometry = CosineGeometry(0, radial_functions, "gaussian")
        self.embedding = Embedding(elements, conditions, channels, cutoff, geometry)
        self.layers = nn.ModuleList(SchnetLayer(channels, radial_functions, mean_neighbours) for _ in range(layers))
        self.output = dense(channels, (channels + 1) // 2, 1)
        self.layer_irreps, self.environment_irreps = [Irreps([(channels, SCALAR)])] * layers, [Irreps()] * layers

    def embed(self, species: Tensor, edges: Edges, conditions: Tensor) -> tuple[Features, Context]:
        return self.embedding(species, edges, conditions)

    def interact(self, layer: int, features: Features, context: Context) -> LayerOutput:
        return LayerOutput({SCALAR: self.layers[layer](features[SCALAR], context)}, {})

    def readout(self, layer: int, features: Features) -> Tensor | float:
        return self.output(features[SCALAR].flatten(1)).flatten() if layer == self.num_layers - 1 else 0.0

    def radial_networks(self) -> list[str]:
        return [f"layers.{layer}.filter" for layer in range(self.num_layers)]
