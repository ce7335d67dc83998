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
from backbones.kernels.geometry import solid_harmonics
from backbones.linear import IrrepsLinear, Linear, add_features
from backbones.neighbour_sum import NeighbourSum
from range_e3.config import ModelConfig
from range_e3.long_range.attention import STRUCTURE

WEIGHTS, GATES, DIRECTION, TENSORS = range(4)  # the formulas' inputs; TENSORS is the first of several


@dataclass(frozen=True)
class _TensorFormula:
    masters: int
    degree: int
    harmonics: bool

    def local_tensors(self, rows: Rows, role: int) -> list[Block]:  # each [2 l + 1]
        """(1 + gate) W A_i^(l) + gate' Y_l(u_i / g). An atom sends role 0, and probes the field with role 1."""
        gates = rows.read(GATES, (2, 1 + self.harmonics, self.degree))[role]
        degrees = range(1, self.degree + 1)
        tensors = [(gates[0, l - 1] + 1) * rows.read(TENSORS + l - 1, (2 * l + 1, 2))[:, role] for l in degrees]
        if not self.harmonics:
            return tensors
        solid = solid_harmonics(rows, rows.read(DIRECTION, (3,), channelwise=False), self.degree)
        return [tensors[n] + gates[1, n] * solid[n] for n in range(self.degree)]


@dataclass(frozen=True)
class TensorPoolFormula(_TensorFormula):
    """T_I^(l) = Σ_i α_Ii source_i^(l)."""

    def __call__(self, rows: Rows) -> None:
        weights = rows.read(WEIGHTS, (self.masters,))
        for slot, source in enumerate(self.local_tensors(rows, role=0)):
            rows.add(slot, weights[:, None] * source, at=STRUCTURE)


@dataclass(frozen=True)
class TensorMixFormula(_TensorFormula):
    """The field F_i^(l) = Σ_I β_iI T_I^(l). Outputs: ⟨F_i^(l), probe_i^(l)⟩, then F of the `returned` degrees."""

    returned: tuple[int, ...]

    def __call__(self, rows: Rows) -> None:
        weights = rows.read(WEIGHTS, (self.masters,))
        overlaps = []
        for l, probe in enumerate(self.local_tensors(rows, role=1), start=1):
            tensors = rows.read(TENSORS + self.degree + l - 1, (self.masters, 2 * l + 1), at=STRUCTURE)
            field = (weights[:, None] * tensors).sum(0)
            overlaps.append((field * probe).sum(0) * (2 * l + 1) ** -0.5)
            if l in self.returned:
                rows.add(1 + self.returned.index(l), field)
        rows.add(0, rows.stack(overlaps))


class MasterTensors(nn.Module):
    head_of_channel: Tensor

    def __init__(
        self,
        config: ModelConfig,
        features: Irreps,
        environment: Irreps,
        encoding: int,
        mean_neighbours: float,
        start: float,
    ) -> None:
        super().__init__()
        channels, width = features.count(SCALAR), config.tensor_channels
        self.irreps, self.shape = natural_irreps(config.master_degree)[1:], (config.masters, width)
        self.invariants = len(self.irreps) * width

        own, both_roles = dict.fromkeys(self.irreps, width), dict.fromkeys(self.irreps, 2 * width)
        self.project = IrrepsLinear({irrep: count for count, irrep in environment}, both_roles)
        missing = [irrep for irrep in self.irreps if irrep not in environment]
        self.neighbour_sum = (
            NeighbourSum(channels, 2 * width, missing, config.cutoff, 0.5 / mean_neighbours**0.5) if missing else None
        )
        self.gates = Linear(channels + encoding, 2 * (1 + config.solid_harmonics) * self.invariants)
        self.partner = IrrepsLinear(own, own)
        self.to_masters = Linear(self.invariants, config.master_channels)
        self.to_atoms = Linear(self.invariants, config.master_channels)
        outputs = {irrep: count for count, irrep in features if config.tensor_write_back}
        self.write_back = IrrepsLinear(own, outputs, start=start)

        heads = torch.arange(config.masters * config.heads).repeat_interleave(width // config.heads)
        self.register_buffer("head_of_channel", heads, persistent=False)
        common = (config.masters, config.master_degree, config.solid_harmonics)
        returned = tuple(irrep.l for irrep in self.write_back.irreps)
        self.pool = Kernel(TensorPoolFormula(*common), width)
        self.mix = Kernel(TensorMixFormula(*common, returned), width)

    def _by_channel(self, weights: Tensor) -> Tensor:  # [atoms, masters or more, heads] → [atoms, masters × width]
        return weights.flatten(1).index_select(1, self.head_of_channel)

    def describe_atoms(
        self,
        local: LayerOutput,
        scalars: Tensor,  # [atoms, channels]
        encoded: Tensor,  # [atoms, channels + encoding]
        direction: Tensor,  # [atoms, 3] u_i / g
        edges: Edges,
    ) -> list[Tensor]:
        """The formulas' inputs from GATES on, which aggregation and broadcast share."""
        tensors = self.project(local.environment)
        if self.neighbour_sum is not None:
            tensors |= self.neighbour_sum(scalars, edges)
        return [self.gates(encoded), direction, *(tensors[irrep] for irrep in self.irreps)]

    def aggregate(
        self,
        atoms: list[Tensor],
        weights: Tensor,  # α [atoms, masters, heads]
        structure: Tensor,  # [atoms]
        structures: int,
    ) -> tuple[Features, Tensor]:  # each [structures, masters, 2 l + 1, width]; [structures, masters, master_channels]
        """The masters' tensors, and what their invariants add to the masters' scalars."""
        shapes = [(structures, self.shape[0], irrep.dim, self.shape[1]) for irrep in self.irreps]
        tensors = dict(
            zip(self.irreps, self.pool([self._by_channel(weights), *atoms], shapes, [structure]), strict=True)
        )
        products = [(tensors[irrep] * partner).sum(2) for irrep, partner in self.partner(tensors).items()]
        return tensors, self.to_masters(torch.asinh(torch.cat(products, dim=-1)))

    def broadcast(
        self,
        atoms: list[Tensor],
        weights: Tensor,  # β [atoms, masters + self-loop, heads]
        structure: Tensor,  # [atoms]
        tensors: Features,
        gate: Tensor | None,  # [structures, masters, 1]
        features: Features,
    ) -> tuple[Features, Tensor]:  # like `features`; [atoms, master_channels]
        """The features with the field added to their tensors, and what the field adds to each atom's message."""
        gated = [tensor if gate is None else tensor * gate[..., None] for tensor in tensors.values()]
        shapes = [(len(structure), irrep.dim, self.shape[1]) for irrep in self.write_back.irreps]
        overlaps, *fields = self.mix(
            [self._by_channel(weights), *atoms, *gated], [(len(structure), self.invariants), *shapes], [structure]
        )
        update = self.write_back(dict(zip(self.write_back.irreps, fields, strict=True)))
        return add_features(features, update), self.to_atoms(overlaps)
