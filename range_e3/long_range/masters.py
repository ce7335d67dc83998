"""RANGE (Caruso et al., Nat. Commun. 2026): after a layer, masters read all atoms and atoms read the masters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from e3nn.o3 import Irreps
from torch import Tensor, nn
from torch.nn.functional import silu

from backbones import SCALAR, Features, LayerOutput
from backbones.linear import Linear
from data_lmdb import Batch
from range_e3.config import ModelConfig
from range_e3.long_range.attention import Aggregate, Broadcast
from range_e3.long_range.base import LongRange
from range_e3.long_range.encoding import centroid_offsets, encode, encoding_size
from range_e3.long_range.size_gate import SizeGate

QUIET_START = 0.05  # of a residual update's weights, so that a new model starts close to its backbone


class RangeState(NamedTuple):
    structure: Tensor  # [atoms]
    encoding: Tensor  # [atoms, encoding]
    gate: Tensor | None  # [structures, masters, 1]
    masters: Tensor  # [structures, masters, master_channels]


class RangeBlock(nn.Module):
    def __init__(self, config: ModelConfig, features: Irreps, environment: Irreps) -> None:
        super().__init__()
        channels, width, encoding = features.count(SCALAR), config.master_channels, encoding_size(config)
        self.residual = config.residual
        self.aggregate = Aggregate(config, channels, encoding)
        self.master_norm = nn.LayerNorm(width)
        self.broadcast = Broadcast(config, channels, encoding)
        self.hidden = Linear(width, width)
        self.atom_norm = nn.LayerNorm(width)
        self.output = Linear(width, channels, start=QUIET_START if config.residual else 1.0)

    def forward(self, local: LayerOutput, state: RangeState) -> tuple[Features, RangeState]:
        scalars = local.features[SCALAR].flatten(1)
        encoded = torch.cat([scalars, state.encoding], dim=1)

        pooled, _ = self.aggregate(scalars, encoded, state.masters, state.structure)
        masters = silu(self.master_norm(pooled))
        if self.residual:
            masters = masters + state.masters

        heard, _ = self.broadcast(scalars, state.encoding, encoded, masters, state.gate, state.structure)
        update = self.output(silu(self.atom_norm(self.hidden(heard))))
        scalars = scalars + update if self.residual else update
        return local.features | {SCALAR: scalars[:, None]}, state._replace(masters=masters)


class Range(LongRange):
    def __init__(
        self,
        config: ModelConfig,
        layer_irreps: Sequence[Irreps],
        environment_irreps: Sequence[Irreps],
        atom_range: Sequence[int],  # fewest and most atoms in a training structure
    ) -> None:
        super().__init__()
        self.config = config
        self.masters = nn.Parameter(torch.randn(config.masters, config.master_channels))
        self.gate = SizeGate(config.masters, atom_range) if config.size_gate and config.masters > 1 else None
        self.blocks = nn.ModuleDict(
            {
                str(layer): RangeBlock(config, layer_irreps[layer], environment_irreps[layer])
                for layer in sorted(set(config.range_layers or ()))
            }
        )

    def start(self, batch: Batch, features: Features) -> RangeState:
        offsets = centroid_offsets(batch).to(self.masters.dtype)
        gate = None if self.gate is None else self.gate(batch)[:, :, None]
        masters = self.masters.expand(len(batch), -1, -1)
        return RangeState(batch.structure, encode(self.config, offsets, batch), gate, masters)

    def exchange(
        self, layer: int, features: Features, local: LayerOutput, state: RangeState
    ) -> tuple[Features, RangeState]:
        return self.blocks[str(layer)](local, state) if str(layer) in self.blocks else (local.features, state)

    def penalty(self) -> Tensor | float:
        return 0.0 if self.gate is None else self.gate.penalty()
