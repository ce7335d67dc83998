"""The exchange between atoms and masters that follows a layer."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn

from backbones import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.layers.norm import LayerNorm
from backbones.linear import Linear
from data_lmdb import Batch, Fragments, InputError, find_pairs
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
    """What the blocks share. Only the masters change from layer to layer."""

    sharing: Sharing
    edges: Edges
    encoding: Tensor  # [atoms, encoding] e_i
    direction: Tensor | None  # [atoms, 3] u_i / ρ
    gate: Tensor | None  # [fragments, masters, 1] λ_I
    masters: Tensor  # [fragments, masters, master_channels] H_I


class RangeBlock(nn.Module):
    """One exchange: the masters read the atoms, and then the atoms read the masters."""

    def __init__(
        self,
        options: RangeOptions,
        features: Irreps,  # of the layer's output
        environment: Irreps,  # of the layer's neighbour sum
        cutoff: float,  # Å
        mean_neighbours: float,  # of an atom in the training data
    ) -> None:
        super().__init__()
        channels = features.count(SCALAR)
        width = options.master_channels
        encoding_width = encoding_size(options)
        direct_path = bool(options.direct_path)
        self.residual = options.residual

        self.aggregate = Aggregate(options, channels, encoding_width)
        self.master_norm = LayerNorm(width)
        self.master_activation = Activation((options.masters,), width, direct_path)

        self.broadcast = Broadcast(options, channels, encoding_width)
        self.hidden = Linear(width, width)  # W1
        self.atom_norm = LayerNorm(width)
        self.atom_activation = Activation((), width, direct_path)
        self.output = Linear(width, channels, start=QUIET_START if options.residual else 1.0)  # W2

        self.tensors = None
        if options.master_degree > 0:
            self.tensors = MasterTensors(
                options, features, environment, encoding_width, cutoff, mean_neighbours, start=QUIET_START
            )

    def forward(self, local: LayerOutput, state: RangeState) -> tuple[Features, RangeState]:
        """From a layer's `local` output, the atoms' new features, and the `state` with the new masters."""
        features = local.features
        fragment = state.sharing.fragment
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
        normalised = self.atom_norm(self.hidden(message))
        update = self.output(self.atom_activation(normalised, message))
        scalars = scalars + update if self.residual else update
        return features | {SCALAR: scalars[:, None]}, state._replace(masters=masters)

    def become_identity(self) -> None:
        """Zero the maps that write to the atoms."""
        writers = nn.ModuleList([self.output])
        if self.tensors is not None:
            writers.append(self.tensors.write_back)
        for weight in writers.parameters():
            nn.init.zeros_(weight)


class Range(LongRange):
    """A `RangeBlock` after each layer of the backbone that the options name, and the masters that they hand on."""

    def __init__(
        self,
        options: RangeOptions,
        *,
        backbone: Backbone,
        cutoff: float,  # Å
        mean_neighbours: float,  # of an atom in the training data
        atom_range: Sequence[int],  # the fewest and the most atoms of a training structure
    ) -> None:
        super().__init__()
        assert options.reach is not None
        self.options = options
        self.cutoff = cutoff
        self.reach = options.reach
        self.molecules = bool(options.has_fragments and options.encode_molecules and self.uses_placement)

        self.encoding = Encoding(options)
        self.place_in_fragments = FragmentPlacement()
        self.masters = nn.Parameter(torch.randn(options.masters, options.master_channels))
        self.gate = None
        if options.size_gate and options.masters > 1:
            self.gate = SizeGate(options.masters, atom_range)
        self.blocks = nn.ModuleDict()
        for layer in options.followed_layers:
            features = backbone.layer_irreps[layer]
            environment = backbone.environment_irreps[layer]
            self.blocks[str(layer)] = RangeBlock(options, features, environment, cutoff, mean_neighbours)

    @property
    def uses_placement(self) -> bool:
        """Whether anything reads the atoms' offsets from their centroid."""
        uses_harmonics = self.options.solid_harmonics and self.options.master_degree > 0
        return bool(self.options.encoding or uses_harmonics)

    def fragments(self, batch: Batch) -> Fragments | None:
        """Those of `batch` that each have their own masters. None if each structure has one set."""
        if self.reach == inf or batch.pairs is None:
            return None
        return batch.pairs.fragments

    def start(self, batch: Batch, edges: Edges, features: Features) -> RangeState:
        sharing = Sharing(batch, self.fragments(batch))
        encoding, direction = self._encode(batch, sharing)
        gate = None
        if self.gate is not None:
            gate = self.gate(batch.sizes, periodic=batch.pbc.any(1))[:, :, None]
        masters = self.masters.expand(len(sharing), -1, -1)
        return RangeState(sharing, edges, encoding, direction, gate, masters)

    def exchange(
        self, layer: int, features: Features, local: LayerOutput, state: RangeState
    ) -> tuple[Features, RangeState]:
        if str(layer) not in self.blocks:
            return local.features, state
        return self.blocks[str(layer)](local, state)

    def check(self, batch: Batch, domain: Domain | None) -> None:
        if domain is None:
            return
        if self.options.periodic_encoding:
            domain.check_cell_sizes(batch)
        if self.reach == inf:
            domain.check_shapes(batch, self.cutoff)
        elif self.uses_placement and batch.is_periodic:
            self._check_centroids(batch, domain)

    def become_identity(self) -> None:
        if not self.options.residual:
            raise InputError("A block that replaces the features cannot begin as the identity. Set residual to true.")
        for block in self.blocks.children():
            assert isinstance(block, RangeBlock)
            block.become_identity()

    def penalty(self) -> Tensor | float:
        return 0.0 if self.gate is None else self.gate.penalty()

    def _check_centroids(self, batch: Batch, domain: Domain) -> None:
        """In a cell, whatever has a centroid may meet its own image, which the encoding must have learned."""
        pairs = find_pairs(batch, self.cutoff, **self.grouping) if batch.pairs is None else batch.pairs
        placed = pairs.molecules if self.molecules else pairs.fragments
        assert placed is not None
        has_long_reach = not self.molecules and placed.joining > self.cutoff
        if has_long_reach:
            domain.check_images(batch, placed)
        domain.check_endless_fragments(placed)

    def _encode(self, batch: Batch, sharing: Sharing) -> tuple[Tensor, Tensor | None]:  # as in `RangeState`
        encoding = self.masters.new_empty(len(batch.positions), 0)
        direction = None
        if self.uses_placement:
            if self.molecules:  # the centroids are then those of molecules, though the masters belong to fragments
                assert batch.pairs is not None
                sharing = Sharing(batch, batch.pairs.molecules)
            placement = place_in_structures(batch) if self.reach == inf else self.place_in_fragments(batch, sharing)
            from_centroid, direction = self.encoding(placement, sharing.fragment, self.masters.dtype)
            if self.options.encoding:
                encoding = from_centroid
        if self.options.periodic_encoding:
            encoding = torch.cat([encoding, cell_waves(batch).to(encoding.dtype)], dim=1)
        return encoding, direction
