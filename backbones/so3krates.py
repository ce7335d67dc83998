"""SO3krates (Frank, Unke, Müller, Chmiela, Nat. Commun. 15, 6539, 2024).

An atom has invariants x, and Euclidean variables χ: one vector of each degree from 1 up, with no channel axis.
"""

from dataclasses import dataclass
from math import pi

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn

from backbones.base import SCALAR, Backbone, Edges, Features, LayerOutput, OptionError, natural_irreps
from backbones.kernels import Kernel, Rows
from backbones.layers.embedding import Context, Embedding
from backbones.layers.geometry import CosineGeometry
from backbones.layers.pairs import BOTH_WAYS
from backbones.linear import Affine, HeadLinear, two_layers

QUIET_START = 0.3  # messages are cubic in x, and training is faster if they start below unit variance


@dataclass(frozen=True)
class ScoreFormula:
    """Σ_c q_ic w_ijc k_jc for each direction of a pair and each head. The channels are those of one head."""

    heads: int

    def __call__(self, rows: Rows) -> None:
        w, shape = rows.read("w", (self.heads,)), (self.heads,)
        scores = [rows.read("query", shape, at=i) * w * rows.read("key", shape, at=j) for j, i, _ in BOTH_WAYS]
        rows.add("scores", rows.stack(scores), channelwise=False)


@dataclass(frozen=True)
class ValueFormula:
    """Σ_j c_ij α_ij v_j, where the cutoff function c is the first of the harmonics."""

    heads: int
    harmonics: int

    def __call__(self, rows: Rows) -> None:
        cutoff = rows.read("harmonics", (self.harmonics,), channelwise=False)[0]
        alpha = rows.read("alpha", (2, self.heads), channelwise=False) * cutoff
        for n, (j, i, _) in enumerate(BOTH_WAYS):
            rows.add("sums", alpha[n] * rows.read("values", (self.heads,), at=j), at=i)


@dataclass(frozen=True)
class DirectionFormula:
    """Σ_j c_ij α_ijl Y_l(r_j - r_i), with orthonormal Y."""

    degree: int

    def __call__(self, rows: Rows) -> None:
        alpha, Y = rows.read("alpha", (2, self.degree)), rows.read("harmonics", ((self.degree + 1) ** 2,))
        for n, (_, i, direction) in enumerate(BOTH_WAYS):
            for l in range(1, self.degree + 1):
                weight = alpha[n, l - 1] * ((-direction) ** l / (4 * pi) ** 0.5)
                rows.add(f"degree_{l}", weight * Y[l**2 : (l + 1) ** 2, None], at=i)


def invariants(chi: list[Tensor]) -> Tensor:  # each [rows, 2 l + 1, 1] → [rows, degrees]
    return torch.cat([part.square().sum(1) * part.shape[1] ** -0.5 for part in chi], dim=1)


class Attention(nn.Module):
    """One branch's α, before the cutoff function. It has no softmax."""

    def __init__(self, channels: int, heads: int, functions: int, degree: int, gain: float, first: bool) -> None:
        super().__init__()
        self.heads, gain = heads, QUIET_START * gain * (channels // heads) ** -0.5
        self.radial = two_layers(functions, channels, channels, gain)
        self.spherical = None if first else two_layers(degree, max(channels // 4, 1), channels, gain)  # χ starts at 0
        self.query, self.key = HeadLinear(heads, channels), HeadLinear(heads, channels)
        self.scores = Kernel(ScoreFormula(heads), channels // heads)

    def forward(self, x: Tensor, differences: Tensor | None, context: Context) -> Tensor:  # [pairs, 2, heads]
        w = self.radial(context.pairs.radial_basis)
        if self.spherical is not None:
            w = w + self.spherical(differences)
        first, second = context.pairs.first, context.pairs.second
        return self.scores(w=w, query=self.query(x), key=self.key(x), first=first, second=second)["scores"]


class So3kratesLayer(nn.Module):
    def __init__(
        self, channels: int, heads: int, functions: int, degree: int, mean_neighbours: float, first: bool, last: bool
    ) -> None:
        super().__init__()
        self.irreps, self.last = natural_irreps(degree)[1:], last
        self.norm = nn.LayerNorm(channels)
        self.feature_branch = Attention(channels, heads, functions, degree, mean_neighbours**-0.5, first)
        self.geometry_branch = Attention(channels, degree, functions, degree, (4 * pi / mean_neighbours) ** 0.5, first)
        self.value = HeadLinear(heads, channels)
        self.sum_values = Kernel(ValueFormula(heads, (degree + 1) ** 2), channels // heads)
        self.sum_directions = Kernel(DirectionFormula(degree))
        self.exchange = Affine(channels + degree, channels + degree * (not last), 0.5)

    def forward(self, features: Features, context: Context) -> Features:
        x, first, second = self.norm(features[SCALAR].flatten(1)), context.pairs.first, context.pairs.second
        chi = [features[irrep] for irrep in self.irreps if irrep in features]
        differences = invariants([c.index_select(0, second) - c.index_select(0, first) for c in chi]) if chi else None

        alpha_f, alpha_g = self.feature_branch(x, differences, context), self.geometry_branch(x, differences, context)
        pairs = {"harmonics": context.pairs.harmonics, "first": first, "second": second}
        x = x + self.sum_values(len(x), alpha=alpha_f, values=self.value(x), **pairs)["sums"]
        directions = self.sum_directions(len(x), alpha=alpha_g, **pairs)
        steps = [directions[f"degree_{irrep.l}"] for irrep in self.irreps]
        chi = [c + step for c, step in zip(chi, steps, strict=True)] if chi else steps

        x = self.norm(x)
        mixed = self.exchange(torch.cat([x, invariants(chi)], dim=1))
        a, b = mixed[:, : x.shape[1]], mixed[:, x.shape[1] :, None, None]
        tensors = {} if self.last else {irrep: chi[n] * (1 + b[:, n]) for n, irrep in enumerate(self.irreps)}
        return {SCALAR: (x + a)[:, None]} | tensors


class So3krates(Backbone):
    """χ is too narrow an environment for equivariant masters, so they sum over neighbours themselves."""

    def __init__(
        self,
        *,
        elements: int,
        conditions: int,
        cutoff: float,
        mean_neighbours: float,
        channels: int = 144,
        layers: int = 3,
        edge_degree: int = 3,
        backbone_heads: int = 4,
        radial_functions: int = 32,
    ) -> None:
        super().__init__()
        if not edge_degree or channels % backbone_heads or channels % edge_degree:
            raise OptionError(
                f"SO3krates shares its {channels} channels among {backbone_heads} backbone_heads, and among the "
                f"degrees from 1 to edge_degree {edge_degree}. Choose channels that both divide."
            )
        geometry = CosineGeometry(edge_degree, radial_functions, "exponential", cutoff)
        self.embedding = Embedding(elements, conditions, channels, cutoff, geometry, (radial_functions / 2) ** 0.5)
        sizes = (channels, backbone_heads, radial_functions, edge_degree, mean_neighbours)
        self.layers = nn.ModuleList(So3kratesLayer(*sizes, layer == 0, layer == layers - 1) for layer in range(layers))
        self.output = two_layers(channels, channels, 1)
        scalars, chi = Irreps([(channels, SCALAR)]), Irreps([(1, irrep) for irrep in natural_irreps(edge_degree)[1:]])
        self.layer_irreps, self.environment_irreps = [scalars + chi] * (layers - 1) + [scalars], [Irreps()] * layers

    def embed(self, species: Tensor, edges: Edges, conditions: Tensor) -> tuple[Features, Context]:
        return self.embedding(species, edges, conditions)

    def interact(self, layer: int, features: Features, context: Context) -> LayerOutput:
        return LayerOutput(self.layers[layer](features, context), {})

    def readout(self, layer: int, features: Features) -> Tensor | float:
        return self.output(features[SCALAR].flatten(1)).flatten() if layer == self.num_layers - 1 else 0.0
