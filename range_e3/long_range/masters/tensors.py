"""The part of a master that turns with the structure.

Attention weights stay invariant, and tensors are only weighted, summed and contracted with their own kind, so O(3)
equivariance is exact. No norm is taken: on symmetric structures pooled tensors are zero, where a root has no gradient.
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
from range_e3.long_range.masters.options import RangeOptions

SOURCE, PROBE = 0, 1  # an atom's two roles: what it sends, and what it meets the field with
AtomOperands = dict[str, Tensor | None]


@dataclass(frozen=True)
class _TensorFormula:
    masters: int
    degree: int
    harmonics: bool

    def atom_tensors(self, rows: Rows, role: int) -> dict[int, Block]:  # by degree, each [2 l + 1]
        """(1 + gate) W A_i^(l) + gate' Y_l(u_i / ρ)."""
        gates = rows.read("gates", (2, 2 if self.harmonics else 1, self.degree))[role]
        degrees = range(1, self.degree + 1)
        tensors = {l: (gates[0, l - 1] + 1) * rows.read(f"environment_{l}", (2 * l + 1, 2))[:, role] for l in degrees}
        if not self.harmonics:
            return tensors
        solid = solid_harmonics(rows, rows.read("direction", (3,), channelwise=False), self.degree)
        return {l: tensors[l] + gates[1, l - 1] * solid[l - 1] for l in degrees}


@dataclass(frozen=True)
class TensorPoolFormula(_TensorFormula):
    """Σ_i p_Ii S_i^(l) over a fragment."""

    def __call__(self, rows: Rows) -> None:
        weights = rows.read("weights", (self.masters,))
        for l, source in self.atom_tensors(rows, SOURCE).items():
            rows.add(f"sums_{l}", weights[:, None, None] * source[:, None], at="fragment")


@dataclass(frozen=True)
class TensorMixFormula(_TensorFormula):
    """The field F_i^(l) = Σ_I β_iI T_I^(l), for the `returned` degrees, and its overlaps ⟨F_i^(l), P_i^(l)⟩."""

    returned: tuple[int, ...]

    def __call__(self, rows: Rows) -> None:
        beta = rows.read("beta", (self.masters,))
        overlaps = []
        for l, probe in self.atom_tensors(rows, PROBE).items():
            tensors = rows.read(f"masters_{l}", (self.masters, 2 * l + 1), at="fragment")
            field = (beta[:, None] * tensors).sum(0)
            overlaps.append((field * probe).sum(0) * (2 * l + 1) ** -0.5)
            if l in self.returned:
                rows.add(f"field_{l}", field[:, None])
        rows.add("overlaps", rows.stack(overlaps))


class MasterTensors(nn.Module):
    head_of_channel: Tensor

    def __init__(
        self,
        options: RangeOptions,
        features: Irreps,
        environment: Irreps,
        encoding: int,
        cutoff: float,
        mean_neighbours: float,
        start: float,
    ) -> None:
        super().__init__()
        channels, width = features.count(SCALAR), options.tensor_channels
        self.irreps = natural_irreps(options.master_degree)[1:]
        invariants = len(self.irreps) * width
        gates = 2 if options.solid_harmonics else 1

        own, both_roles = dict.fromkeys(self.irreps, width), dict.fromkeys(self.irreps, 2 * width)
        self.project = IrrepsLinear({irrep: count for count, irrep in environment}, both_roles)
        missing = [irrep for irrep in self.irreps if irrep not in environment]
        self.neighbour_sum = (
            NeighbourSum(channels, 2 * width, missing, cutoff, 0.5 / mean_neighbours**0.5) if missing else None
        )
        self.gates = Linear(channels + encoding, 2 * gates * invariants)
        self.partner = IrrepsLinear(own, own)
        self.to_masters = Linear(invariants, options.master_channels)
        self.to_atoms = Linear(invariants, options.master_channels)
        outputs = {irrep: count for count, irrep in features if options.tensor_write_back}
        self.write_back = IrrepsLinear(own, outputs, start=start)

        heads = torch.arange(options.masters * options.heads).repeat_interleave(width // options.heads)
        self.register_buffer("head_of_channel", heads, persistent=False)
        common = (options.masters, options.master_degree, options.solid_harmonics)
        returned = tuple(irrep.l for irrep in self.write_back.irreps)
        self.pool = Kernel(TensorPoolFormula(*common), width)
        self.averages = nn.ModuleList(Average(options, width, (irrep.dim,)) for irrep in self.irreps)
        self.mix = Kernel(TensorMixFormula(*common, returned), width)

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
        tensors = {irrep: self.averages[irrep.l - 1](pooled[f"sums_{irrep.l}"], alpha) for irrep in self.irreps}
        products = [(tensors[irrep] * partner).sum(2) for irrep, partner in self.partner(tensors).items()]
        return tensors, self.to_masters(torch.asinh(torch.cat(products, dim=-1)))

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
        return add_features(features, self.write_back(fields)), self.to_atoms(mixed["overlaps"])

    def _by_channel(self, weights: Tensor) -> Tensor:  # [atoms, masters or more, heads] → [atoms, masters × width]
        return weights.flatten(1).index_select(1, self.head_of_channel)
