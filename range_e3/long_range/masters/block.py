"""The exchange between atoms and masters that follows a layer."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn

from backbones import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.linear import Linear
from data_lmdb import Batch, Fragments, InputError, find_pairs
from data_lmdb.neighbours.fragments import longest_link
from range_e3.long_range.base import LongRange
from range_e3.long_range.domain import Domain
from range_e3.long_range.masters.activation import Activation
from range_e3.long_range.masters.aggregate import Aggregate
from range_e3.long_range.masters.broadcast import Broadcast
from range_e3.long_range.masters.cell_waves import cell_waves
from range_e3.long_range.masters.encoding import Encoding, encoding_size
from range_e3.long_range.masters.options import RangeOptions
from range_e3.long_range.masters.placement import FragmentPlacement, place_in_structures
from range_e3.long_range.masters.sharing import Sharing
from range_e3.long_range.masters.size_gate import SizeGate
from range_e3.long_range.masters.tensors import MasterTensors

QUIET_START = 0.05  # of a residual update's weights, so that a new model starts close to its backbone


class RangeState(NamedTuple):
    sharing: Sharing
    edges: Edges
    encoding: Tensor  # [atoms, encoding] e_i
    direction: Tensor | None  # [atoms, 3] u_i / ρ
    gate: Tensor | None  # [fragments, masters, 1] λ_I
    masters: Tensor  # [fragments, masters, master_channels] H_I


class RangeBlock(nn.Module):
    def __init__(
        self, options: RangeOptions, features: Irreps, environment: Irreps, cutoff: float, mean_neighbours: float
    ) -> None:
        super().__init__()
        channels, width, encoding = features.count(SCALAR), options.master_channels, encoding_size(options)
        self.residual = options.residual
        self.aggregate = Aggregate(options, channels, encoding)
        self.master_norm = nn.LayerNorm(width)
        self.master_activation = Activation((options.masters,), width, bool(options.direct_path))
        self.broadcast = Broadcast(options, channels, encoding)
        self.hidden = Linear(width, width)
        self.atom_norm = nn.LayerNorm(width)
        self.atom_activation = Activation((), width, bool(options.direct_path))
        self.output = Linear(width, channels, start=QUIET_START if options.residual else 1.0)
        self.tensors = None
        if options.master_degree:
            self.tensors = MasterTensors(options, features, environment, encoding, cutoff, mean_neighbours, QUIET_START)

    def forward(self, local: LayerOutput, state: RangeState) -> tuple[Features, RangeState]:
        features, fragment = local.features, state.sharing.fragment
        scalars = features[SCALAR].flatten(1)
        encoded = torch.cat([scalars, state.encoding], dim=1)

        # H_I ← H_I + σ(LN(v_I)) + γ(v_I), with v_I = Σ_i α_Ii v_i
        pooled, alpha = self.aggregate(scalars, encoded, state.masters, state.sharing)
        if self.tensors is not None:
            atoms = self.tensors.describe_atoms(local, scalars, encoded, state.direction, state.edges)
            tensors, invariants = self.tensors.aggregate(atoms, alpha)
            pooled = pooled + invariants
        masters = self.master_activation(self.master_norm(pooled), pooled)
        if self.residual:
            masters = masters + state.masters

        # h_i ← h_i + W2 (σ(LN(W1 m_i)) + γ(m_i))
        message, beta = self.broadcast(scalars, state.encoding, encoded, masters, state.gate, fragment)
        if self.tensors is not None:
            features, overlaps = self.tensors.broadcast(atoms, beta, tensors, state.gate, fragment, features)
            message = message + overlaps
        update = self.output(self.atom_activation(self.atom_norm(self.hidden(message)), message))
        scalars = scalars + update if self.residual else update
        return features | {SCALAR: scalars[:, None]}, state._replace(masters=masters)


class Range(LongRange):
    def __init__(
        self,
        options: RangeOptions,
        *,
        backbone: Backbone,
        cutoff: float,
        atomic_numbers: Sequence[int],
        mean_neighbours: float,
        atom_range: Sequence[int],
    ) -> None:
        super().__init__()
        self.options, self.encoding, self.place_in_fragments = options, Encoding(options), FragmentPlacement()
        assert options.reach is not None
        self.cutoff, self.reach = cutoff, options.reach
        self.molecules = bool(options.has_fragments and options.encode_molecules and self.uses_placement)
        if self.molecules and (longest := longest_link(atomic_numbers)) > cutoff:
            needs = "atoms, not beads" if longest == inf else f"a cutoff of {longest:.1f} Å for these elements' bonds"
            raise InputError(f"encode_molecules needs {needs}. Leave that option out.")
        self.masters = nn.Parameter(torch.randn(options.masters, options.master_channels))
        self.gate = None
        if options.size_gate and options.masters > 1:
            self.gate = SizeGate(options.masters, atom_range)
        self.blocks = nn.ModuleDict()
        for layer in options.followed_layers:
            irreps = backbone.layer_irreps[layer], backbone.environment_irreps[layer]
            self.blocks[str(layer)] = RangeBlock(options, *irreps, cutoff, mean_neighbours)

    @property
    def uses_placement(self) -> bool:
        return bool(self.options.encoding or (self.options.solid_harmonics and self.options.master_degree))

    def fragments(self, batch: Batch) -> Fragments | None:
        return None if self.reach == inf or batch.pairs is None else batch.pairs.fragments

    def start(self, batch: Batch, edges: Edges, features: Features) -> RangeState:
        sharing = Sharing(batch, self.fragments(batch))
        encoding, direction = self._encode(batch, sharing)
        gate = None if self.gate is None else self.gate(batch.sizes, batch.pbc.any(1))[:, :, None]
        return RangeState(sharing, edges, encoding, direction, gate, self.masters.expand(len(sharing), -1, -1))

    def exchange(
        self, layer: int, features: Features, local: LayerOutput, state: RangeState
    ) -> tuple[Features, RangeState]:
        return self.blocks[str(layer)](local, state) if str(layer) in self.blocks else (local.features, state)

    def check(self, batch: Batch, domain: Domain | None) -> None:
        if domain is None:
            return
        if self.options.periodic_encoding:
            domain.check_cell_sizes(batch)
        if self.reach == inf:
            domain.check_shapes(batch, self.cutoff)
        elif self.uses_placement and batch.pbc.any():
            pairs = find_pairs(batch, self.cutoff, **self.grouping) if batch.pairs is None else batch.pairs
            placed = pairs.molecules if self.molecules else pairs.fragments
            assert placed is not None
            if not self.molecules and placed.joining > self.cutoff:
                domain.check_images(batch, placed)
            domain.check_endless_fragments(placed)

    def become_identity(self) -> None:
        if not self.options.residual:
            raise InputError("A block that replaces the features cannot begin as the identity. Set residual to true.")
        for block in self.blocks.children():
            assert isinstance(block, RangeBlock)
            writers = [block.output] if block.tensors is None else [block.output, block.tensors.write_back]
            for weight in nn.ModuleList(writers).parameters():
                nn.init.zeros_(weight)

    def penalty(self) -> Tensor | float:
        return 0.0 if self.gate is None else self.gate.penalty()

    def _encode(self, batch: Batch, sharing: Sharing) -> tuple[Tensor, Tensor | None]:  # as in `RangeState`
        encoding, direction = self.masters.new_zeros(len(batch.positions), 0), None
        if self.uses_placement:
            if self.molecules:
                assert batch.pairs is not None
                sharing = Sharing(batch, batch.pairs.molecules)
            placement = place_in_structures(batch) if self.reach == inf else self.place_in_fragments(batch, sharing)
            gaussians, direction = self.encoding(placement, sharing.fragment, self.masters.dtype)
            if self.options.encoding:
                encoding = gaussians
        if self.options.periodic_encoding:
            encoding = torch.cat([encoding, cell_waves(batch).to(encoding.dtype)], dim=1)
        return encoding, direction
