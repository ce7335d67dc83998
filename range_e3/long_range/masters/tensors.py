"""The part of a master that turns with the structure.

Attention weights stay invariant, and tensors are only weighted, summed and contracted with their own kind, so O(3)
equivariance is exact. No plain norm is taken: on symmetric structures pooled tensors are zero, where it has no slope.
In the formulas a row is an atom. Each channel has the attention weights of its head.
"""

from dataclasses import dataclass

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn

from backbones import SCALAR, Edges, Features, LayerOutput
from backbones.base import natural_irreps
from backbones.kernels import Block, Kernel, Rows
from backbones.layers.geometry import solid_harmonics
from backbones.layers.neighbour_sum import NeighbourSum
from backbones.linear import IrrepsLinear, Linear, add_features
from range_e3.long_range.masters.aggregate import Alpha, Average
from range_e3.long_range.masters.invariants import Invariants
from range_e3.long_range.masters.options import RangeOptions

# An atom has tensors in two roles: the source S that it sends, and the probe P that it meets the field with.
SOURCE, PROBE = 0, 1
ROLES = 2
# Each is a sum of up to two gated terms.
ENVIRONMENT, HARMONIC = 0, 1
GATE_BOUND = 4.0
NEIGHBOUR_SUM_SCALE = 0.5  # over the root of the mean number of neighbours

AtomOperands = dict[str, Tensor | None]
"""What `_TensorFormula.atom_tensors` reads, by name."""


def _terms(harmonics: bool) -> int:
    return 2 if harmonics else 1


@dataclass(frozen=True)
class _TensorFormula:
    masters: int
    degree: int
    harmonics: bool
    bounded: bool

    def atom_tensors(self, rows: Rows, role: int) -> dict[int, Block]:  # by degree, each [2 l + 1]
        """(1 + gate) W A_i^(l) + gate' |u_i / ρ|^l Y_l(u_i), in the `role` of source or probe."""
        gates = rows.read("gates", (ROLES, _terms(self.harmonics), self.degree))[role]
        if self.bounded:
            gates = rows.tanh(gates * (1 / GATE_BOUND)) * GATE_BOUND
        tensors = {}
        for l in range(1, self.degree + 1):
            gain = gates[ENVIRONMENT, l - 1] + 1
            tensors[l] = gain * rows.read(f"environment_{l}", (2 * l + 1, ROLES))[:, role]
        if self.harmonics:
            direction = rows.read("direction", (3,), channelwise=False)
            for l, harmonic in enumerate(solid_harmonics(rows, direction, self.degree), start=1):
                tensors[l] = tensors[l] + gates[HARMONIC, l - 1] * harmonic
        return tensors


@dataclass(frozen=True)
class TensorPoolFormula(_TensorFormula):
    """Σ_i p_Ii S_i^(l) over a fragment."""

    def __call__(self, rows: Rows) -> None:
        weights = rows.read("weights", (self.masters,))
        for l, source in self.atom_tensors(rows, SOURCE).items():
            rows.add(f"sums_{l}", weights[:, None, None] * source[:, None], at="fragment")


@dataclass(frozen=True)
class TensorMixFormula(_TensorFormula):
    """The field F_i^(l) = Σ_I β_iI T_I^(l), for the `returned` degrees, and its overlaps ⟨F_i^(l), P_i^(l)⟩.

    Unless they are `bounded`, both are polynomials in the features, whose degree multiplies from layer to layer.
    """

    returned: tuple[int, ...]

    def __call__(self, rows: Rows) -> None:
        beta = rows.read("beta", (self.masters,))
        overlaps = []
        for l, probe in self.atom_tensors(rows, PROBE).items():
            tensors = rows.read(f"masters_{l}", (self.masters, 2 * l + 1), at="fragment")
            field = (beta[:, None] * tensors).sum(0)
            if self.bounded:
                mean_square = (field * field).sum(0) * (1 / (2 * l + 1))
                field = field * rows.apply("rsqrt", mean_square + 1)
            overlap = (field * probe).sum(0) * (2 * l + 1) ** -0.5
            overlaps.append(rows.apply("asinh", overlap) if self.bounded else overlap)
            if l in self.returned:
                rows.add(f"field_{l}", field[:, None])
        rows.add("overlaps", rows.stack(overlaps))


class MasterTensors(nn.Module):
    """The masters' tensors T_I^(l) in one block, for l = 1 to `options.master_degree`.

    The block calls `describe_atoms` and `aggregate` in its first half, and `broadcast` in its second.
    """

    head_of_channel: Tensor  # [masters × tensor_channels] an index into [masters × heads]

    def __init__(
        self,
        options: RangeOptions,
        features: Irreps,  # of the layer's output
        environment: Irreps,  # of the layer's neighbour sum
        encoding_width: int,
        cutoff: float,  # Å
        mean_neighbours: float,  # of an atom in the training data
        start: float,  # the first size of the weights that write to the atoms' tensors
    ) -> None:
        super().__init__()
        channels = features.count(SCALAR)
        width = options.tensor_channels
        self.irreps = natural_irreps(options.master_degree)[1:]
        invariants = len(self.irreps) * width  # one for each degree and channel
        own_widths = dict.fromkeys(self.irreps, width)

        # What an atom's source and probe are made from.
        environment_widths = {irrep: count for count, irrep in environment}
        self.project = IrrepsLinear(environment_widths, dict.fromkeys(self.irreps, ROLES * width))  # W
        missing = [irrep for irrep in self.irreps if irrep not in environment]
        self.neighbour_sum = None
        if missing:
            scale = NEIGHBOUR_SUM_SCALE / mean_neighbours**0.5
            self.neighbour_sum = NeighbourSum(channels, ROLES * width, missing, cutoff, scale)
        self.gates = Linear(channels + encoding_width, ROLES * _terms(options.solid_harmonics) * invariants)  # G, G'

        # What the masters' tensors add to the masters' scalars, to the messages and to the atoms' tensors.
        self.partner = IrrepsLinear(own_widths, own_widths)  # W'
        self.to_masters = Linear(invariants, options.master_channels)  # W_H
        self.to_atoms = Linear(invariants, options.master_channels)  # W_m
        written_widths = {irrep: count for count, irrep in features} if options.tensor_write_back else {}
        self.write_back = IrrepsLinear(own_widths, written_widths, start=start)  # W_l

        heads = torch.arange(options.masters * options.heads).repeat_interleave(width // options.heads)
        self.register_buffer("head_of_channel", heads, persistent=False)
        shared = (options.masters, options.master_degree, options.solid_harmonics, options.bounded_tensors)
        returned = tuple(irrep.l for irrep in self.write_back.irreps)
        self.pool = Kernel(TensorPoolFormula(*shared), width)
        self.averages = nn.ModuleList(Average(options, width, components=(irrep.dim,)) for irrep in self.irreps)
        self.invariants = Invariants(options.master_degree, width)
        self.mix = Kernel(TensorMixFormula(*shared, returned), width)

    def describe_atoms(
        self,
        local: LayerOutput,
        scalars: Tensor,  # [atoms, channels]
        encoded: Tensor,  # [atoms, channels + encoding]
        direction: Tensor | None,  # [atoms, 3] u_i / ρ
        edges: Edges,
    ) -> AtomOperands:
        """What the formulas make an atom's source S_i and probe P_i from."""
        environment = self.project(local.environment)
        if self.neighbour_sum is not None:
            environment |= self.neighbour_sum(scalars, edges)
        by_degree = {f"environment_{irrep.l}": environment[irrep] for irrep in self.irreps}
        return {"gates": self.gates(encoded), "direction": direction, **by_degree}

    def aggregate(self, atoms: AtomOperands, alpha: Alpha) -> tuple[Features, Tensor]:
        """T_I^(l) = Σ_i α_Ii S_i^(l), each [fragments, masters, 2 l + 1, tensor_channels].

        Then W_H asinh ⟨T_I^(l), W' T_I^(l)⟩ [fragments, masters, master_channels], for the masters' scalars.
        """
        sharing = alpha.sharing
        pooled = self.pool(len(sharing), weights=self._by_channel(alpha.weights), fragment=sharing.fragment, **atoms)
        tensors = {}
        for irrep, average in zip(self.irreps, self.averages, strict=True):
            tensors[irrep] = average(pooled[f"sums_{irrep.l}"], alpha)

        partners = self.partner(tensors)
        invariants = self.invariants(list(tensors.values()), list(partners.values()))
        return tensors, self.to_masters(invariants)

    def broadcast(
        self,
        atoms: AtomOperands,
        beta: Tensor,  # [atoms, masters + self-loop, heads]
        tensors: Features,  # T_I
        gate: Tensor | None,  # [fragments, masters, 1] λ_I
        fragment: Tensor,  # [atoms]
        features: Features,
    ) -> tuple[Features, Tensor]:  # like `features`; [atoms, master_channels]
        """The features with W_l F_i^(l) added to their tensors, and W_m ⟨F_i^(l), P_i^(l)⟩ for each atom's message."""
        if gate is not None:
            tensors = {irrep: tensor * gate[..., None] for irrep, tensor in tensors.items()}
        masters = {f"masters_{irrep.l}": tensor for irrep, tensor in tensors.items()}
        mixed = self.mix(beta=self._by_channel(beta), fragment=fragment, **masters, **atoms)
        fields = {irrep: mixed[f"field_{irrep.l}"] for irrep in self.write_back.irreps}
        features = add_features(features, self.write_back(fields))
        return features, self.to_atoms(mixed["overlaps"])

    def _by_channel(self, weights: Tensor) -> Tensor:  # [atoms, masters or more, heads] → [atoms, masters × width]
        return weights.flatten(1).index_select(1, self.head_of_channel)
