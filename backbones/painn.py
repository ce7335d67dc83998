"""PaiNN (Schütt, Unke, Gastegger, ICML 2021): scalars s and vectors v, a message and an update in each layer."""

from dataclasses import dataclass

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn

from backbones.base import SCALAR, VECTOR, Backbone, Edges, Features, LayerOutput
from backbones.kernels import Kernel, Rows
from backbones.layers.embedding import Context, Embedding
from backbones.layers.geometry import CosineGeometry
from backbones.layers.pairs import BOTH_WAYS, PairKernel
from backbones.linear import Affine, Linear, two_layers

NORM_FLOOR = 1e-4  # under the root of |V v|², which is zero on symmetric sites


@dataclass(frozen=True)
class MessageFormula:
    """Δs_i = Σ_j φ_s W_s and Δv_i = Σ_j φ_vs W_vs r̂_ij + φ_vv W_vv v_j. The first layer has no v, and two parts."""

    parts: int

    def __call__(self, rows: Rows) -> None:
        W = rows.read("radial", (self.parts,))
        harmonics = rows.read("harmonics", (4,), channelwise=False)  # the cutoff function, then the direction times it
        for sender, receiver, direction in BOTH_WAYS:
            gates = rows.read("phi", (self.parts,), at=sender) * W
            vector = gates[1] * direction * harmonics[1:]
            if self.parts == 3:
                vector = vector + gates[2] * harmonics[0] * rows.read("v", (3,), at=sender)
            rows.add("delta_s", gates[0] * harmonics[0], at=receiver)
            rows.add("delta_v", vector[:, None], at=receiver)


@dataclass(frozen=True)
class NormFormula:
    """|V v|, from U v and V v side by side."""

    def __call__(self, rows: Rows) -> None:
        Vv = rows.read("mixed", (3, 2))[:, 1]
        squared = (Vv * Vv).sum(0) + NORM_FLOOR
        rows.add("norm", squared * rows.apply("rsqrt", squared))


@dataclass(frozen=True)
class UpdateFormula:
    """s + a_ss + a_sv ⟨U v, V v⟩ and v + a_vv U v. The last layer returns no v, and has two parts."""

    parts: int

    def __call__(self, rows: Rows) -> None:
        a, mixed = rows.read("a", (self.parts,)), rows.read("mixed", (3, 2))
        Uv, Vv = mixed[:, 0], mixed[:, 1]
        rows.add("s", rows.read("s", (1, 1)) + a[0] + a[1] * (Uv * Vv).sum(0))
        if self.parts == 3:
            rows.add("v", (rows.read("v", (3,)) + a[2] * Uv)[:, None])


class PainnLayer(nn.Module):
    def __init__(self, channels: int, radial_functions: int, mean_neighbours: float, first: bool, last: bool) -> None:
        super().__init__()
        message_parts, update_parts = 2 if first else 3, 2 if last else 3
        self.last = last
        self.phi = two_layers(channels, channels, message_parts * channels, mean_neighbours**-0.5)
        self.filter = Affine(radial_functions, message_parts * channels)
        self.message = PairKernel(MessageFormula(message_parts), channels)
        self.mix = Linear(channels, 2 * channels)
        self.norm = Kernel(NormFormula(), channels)
        self.gates = two_layers(2 * channels, channels, update_parts * channels, 0.25)
        self.update = Kernel(UpdateFormula(update_parts), channels)

    def forward(self, features: Features, context: Context) -> LayerOutput:
        s, v = features[SCALAR].flatten(1), features.get(VECTOR)
        message = self.message(self.filter, context.pairs, len(s), phi=self.phi(s), v=v)
        s = s + message["delta_s"]
        v = message["delta_v"] if v is None else v + message["delta_v"]

        mixed = self.mix(v)
        a = self.gates(torch.cat([s, self.norm(mixed=mixed)["norm"]], dim=1))
        updated = self.update(a=a, mixed=mixed, s=s, v=v)
        features = {SCALAR: updated["s"]} if self.last else {SCALAR: updated["s"], VECTOR: updated["v"]}
        return LayerOutput(features, {VECTOR: message["delta_v"]})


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
