"""RANGE (Caruso et al., Nat. Commun. 2026): after a layer, masters read all atoms and atoms read the masters."""

from typing import NamedTuple

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn
from torch.nn.functional import silu

from backbones import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.linear import Linear
from data_lmdb import Batch, InputError
from range_e3.calibration import Calibration
from range_e3.config import ModelConfig
from range_e3.long_range.attention import Aggregate, Broadcast
from range_e3.long_range.base import LongRange
from range_e3.long_range.cell_waves import WINDOWS, cell_waves
from range_e3.long_range.encoding import Encoding, encoding_size
from range_e3.long_range.size_gate import SizeGate
from range_e3.long_range.tensors import MasterTensors

QUIET_START = 0.05  # of a residual update's weights, so that a new model starts close to its backbone


class RangeState(NamedTuple):
    structure: Tensor  # [atoms]
    edges: Edges
    encoding: Tensor  # [atoms, encoding]
    direction: Tensor  # [atoms, 3] offset from the centroid, over the radius of gyration
    gate: Tensor | None  # [structures, masters, 1]
    masters: Tensor  # [structures, masters, master_channels]


class RangeBlock(nn.Module):
    def __init__(self, config: ModelConfig, features: Irreps, environment: Irreps, mean_neighbours: float) -> None:
        super().__init__()
        channels, width = features.count(SCALAR), config.master_channels
        encoding = encoding_size(config) + WINDOWS * config.periodic_encoding
        self.residual = config.residual
        self.aggregate = Aggregate(config, channels, encoding)
        self.master_norm = nn.LayerNorm(width)
        self.broadcast = Broadcast(config, channels, encoding)
        self.hidden = Linear(width, width)
        self.atom_norm = nn.LayerNorm(width)
        self.output = Linear(width, channels, start=QUIET_START if config.residual else 1.0)
        self.tensors = None
        if config.master_degree:
            self.tensors = MasterTensors(config, features, environment, encoding, mean_neighbours, QUIET_START)

    def forward(self, local: LayerOutput, state: RangeState) -> tuple[Features, RangeState]:
        features, scalars, structure = local.features, local.features[SCALAR].flatten(1), state.structure
        encoded = torch.cat([scalars, state.encoding], dim=1)

        pooled, alpha = self.aggregate(scalars, encoded, state.masters, structure)
        if self.tensors is not None:
            atoms = self.tensors.describe_atoms(local, scalars, encoded, state.direction, state.edges)
            tensors, invariants = self.tensors.aggregate(atoms, alpha, structure, len(pooled))
            pooled = pooled + invariants
        masters = silu(self.master_norm(pooled))
        if self.residual:
            masters = masters + state.masters

        heard, beta = self.broadcast(scalars, state.encoding, encoded, masters, state.gate, structure)
        if self.tensors is not None:
            features, overlaps = self.tensors.broadcast(atoms, beta, structure, tensors, state.gate, features)
            heard = heard + overlaps
        update = self.output(silu(self.atom_norm(self.hidden(heard))))
        scalars = scalars + update if self.residual else update
        return features | {SCALAR: scalars[:, None]}, state._replace(masters=masters)


class Range(LongRange):
    def __init__(self, config: ModelConfig, backbone: Backbone, calibration: Calibration) -> None:
        super().__init__()
        self.config, self.encoding = config, Encoding(config)
        self.masters = nn.Parameter(torch.randn(config.masters, config.master_channels))
        self.gate = (
            SizeGate(config.masters, calibration.atom_range) if config.size_gate and config.masters > 1 else None
        )
        self.blocks = nn.ModuleDict(
            {
                str(layer): RangeBlock(
                    config,
                    backbone.layer_irreps[layer],
                    backbone.environment_irreps[layer],
                    calibration.mean_neighbours,
                )
                for layer in sorted(set(config.range_layers or ()))
            }
        )

    def start(self, batch: Batch, edges: Edges, features: Features) -> RangeState:
        encoding, direction = self.encoding(batch, self.masters.dtype)
        if self.config.periodic_encoding:
            encoding = torch.cat([encoding, cell_waves(batch).to(encoding.dtype)], dim=1)
        gate = None if self.gate is None else self.gate(batch.sizes, batch.pbc.any(1))[:, :, None]
        masters = self.masters.expand(len(batch), -1, -1)
        return RangeState(batch.structure, edges, encoding, direction, gate, masters)

    def exchange(
        self, layer: int, features: Features, local: LayerOutput, state: RangeState
    ) -> tuple[Features, RangeState]:
        return self.blocks[str(layer)](local, state) if str(layer) in self.blocks else (local.features, state)

    def become_identity(self) -> None:
        if not self.config.residual:
            raise InputError("A block that replaces the features cannot begin as the identity. Set residual to true.")
        for block in self.blocks.children():
            assert isinstance(block, RangeBlock)
            writers = [block.output] if block.tensors is None else [block.output, block.tensors.write_back]
            for weight in nn.ModuleList(writers).parameters():
                nn.init.zeros_(weight)

    def penalty(self) -> Tensor | float:
        return 0.0 if self.gate is None else self.gate.penalty()
