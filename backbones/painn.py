"""PaiNN (Schütt, Unke, Gastegger, ICML 2021): scalars s and vectors v, a message and an update in each layer."""

from dataclasses import dataclass

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn

from backbones.base import SCALAR, VECTOR, Backbone, Edges, Features, LayerOutput
from backbones.embedding import Context, Embedding
from backbones.kernels import Kernel, Rows
from backbones.kernels.geometry import CosineGeometry
from backbones.kernels.pairs import BOTH_WAYS, PairKernel
from backbones.linear import Affine, Linear, two_layers

NORM_FLOOR = 1e-4  # under the root of |V v|², which is zero on symmetric sites


@dataclass(frozen=True)
class MessageFormula:
    """Δs_i = Σ_j φ_s W_s and Δv_i = Σ_j φ_vs W_vs r̂_ij + φ_vv W_vv v_j. The first layer has no v, and two parts."""

    parts: int

    def __call__(self, rows: Rows) -> None:
        W = rows.read(0, (self.parts,))
        harmonics = rows.read(1, (4,), channelwise=False)  # the cutoff function, then the direction times it
        for sender, receiver, direction in BOTH_WAYS:
            gates = rows.read(2, (self.parts,), at=sender) * W
            vector = gates[1] * direction * harmonics[1:]
            if self.parts == 3:
                vector = vector + gates[2] * harmonics[0] * rows.read(3, (3,), at=sender)
            rows.add(0, gates[0] * harmonics[0], at=receiver)
            rows.add(1, vector, at=receiver)


@dataclass(frozen=True)
class NormFormula:
    """|V v|, from U v and V v side by side."""

    def __call__(self, rows: Rows) -> None:
        Vv = rows.read(0, (3, 2))[:, 1]
        squared = (Vv * Vv).sum(0) + NORM_FLOOR
        rows.add(0, squared * rows.apply("rsqrt", squared))


@dataclass(frozen=True)
class UpdateFormula:
    """s + a_ss + a_sv ⟨U v, V v⟩ and v + a_vv U v. The last layer returns no v, and has two parts."""

    parts: int

    def __call__(self, rows: Rows) -> None:
        a, mixed = rows.read(0, (self.parts,)), rows.read(1, (3, 2))
        rows.add(0, rows.read(2, (1,)) + a[0] + a[1] * (mixed[:, 0] * mixed[:, 1]).sum(0))
        if self.parts == 3:
            rows.add(1, rows.read(3, (3,)) + a[2] * mixed[:, 0])


class PainnLayer(nn.Module):
    def __init__(self, channels: int, radial_functions: int, mean_neighbours: float, first: bool, last: bool) -> None:
        super().__init__()
        self.last = last
        self.phi = two_layers(channels, channels, (3 - first) * channels, mean_neighbours**-0.5)
        self.filter = Affine(radial_functions, (3 - first) * channels)
        self.message = PairKernel(MessageFormula(3 - first), channels, atom_inputs=2 - first)
        self.mix = Linear(channels, 2 * channels)
        self.norm = Kernel(NormFormula(), channels)
        self.gates = two_layers(2 * channels, channels, (3 - last) * channels, 0.25)
        self.update = Kernel(UpdateFormula(3 - last), channels)

    def forward(self, features: Features, context: Context) -> LayerOutput:
        s, previous = features[SCALAR].flatten(1), [features[VECTOR]] if VECTOR in features else []
        shapes = [s.shape, (len(s), 3, s.shape[1])]
        delta_s, delta_v = self.message(self.filter, context.pairs, [self.phi(s), *previous], shapes)
        s, v = s + delta_s, sum(previous, delta_v)

        mixed = self.mix(v)
        a = self.gates(torch.cat([s, *self.norm([mixed], shapes[:1])], dim=1))
        if self.last:
            return LayerOutput({SCALAR: self.update([a, mixed, s], shapes[:1])[0][:, None]}, {VECTOR: delta_v})
        s, v = self.update([a, mixed, s, v], shapes)
        return LayerOutput({SCALAR: s[:, None], VECTOR: v}, {VECTOR: delta_v})


class Painn(Backbone):
    def __init__(
        self,
        *,
        elements: int,
        conditions: int,
        cutoff: float,
        mean_neighbours: float,
        channels: int = 128,
        layers: int = 3,
        radial_functions: int = 20,
    ) -> None:
        super().__init__()
        geometry = CosineGeometry(1, radial_functions, "bessel")
        self.embedding = Embedding(elements, conditions, channels, cutoff, geometry, 1 / cutoff)
        self.layers = nn.ModuleList(
            PainnLayer(channels, radial_functions, mean_neighbours, layer == 0, layer == layers - 1)
            for layer in range(layers)
        )
        self.output = two_layers(channels, (channels + 1) // 2, 1)
        scalars, vectors = Irreps([(channels, SCALAR)]), Irreps([(channels, VECTOR)])
        self.layer_irreps, self.environment_irreps = [scalars + vectors] * (layers - 1) + [scalars], [vectors] * layers

    def embed(self, species: Tensor, edges: Edges, conditions: Tensor) -> tuple[Features, Context]:
        return self.embedding(species, edges, conditions)

    def interact(self, layer: int, features: Features, context: Context) -> LayerOutput:
        return self.layers[layer](features, context)

    def readout(self, layer: int, features: Features) -> Tensor | float:
        return self.output(features[SCALAR].flatten(1)).flatten() if layer == self.num_layers - 1 else 0.0

    def radial_networks(self) -> list[str]:
        return [f"layers.{layer}.filter" for layer in range(self.num_layers)]
