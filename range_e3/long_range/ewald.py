"""Ewald message passing (Kosmala, Gasteiger, Gao, Günnemann, ICML 2023): messages through a few plane waves.

m_i = 0.01 Σ_j d_i d_j Σ_k Φ_k z_j cos(k·(r_i - r_j)), summed through structure factors at a cost linear in atoms.
"""

from dataclasses import dataclass
from itertools import product
from math import pi
from typing import Annotated, NamedTuple

import torch
from torch import Tensor, nn

from backbones import SCALAR, Backbone, Edges, Features, LayerOutput, OptionError, Within
from backbones.activations import Silu
from backbones.layers.geometry import envelope
from backbones.linear import Linear, perceptron
from data_lmdb import Batch
from range_e3.long_range.axes import check_frame, find_frame
from range_e3.long_range.base import LongRange
from range_e3.long_range.domain import Domain
from range_e3.long_range.options import LayerOptions, check_grid

RANK = 8  # of the filters' bottleneck
GAUSSIANS = 48
BASIS_MARGIN = 0.1  # 1/Å past the longest wave vector, where the envelope reaches zero
MESSAGE_SCALE = 0.01
LONGEST_ORDER = 12  # of a molecule's wave vectors, in spacings


@dataclass(frozen=True, kw_only=True)
class EwaldOptions(LayerOptions):
    """The wave vectors, and the depth of a block."""

    ewald_cutoff: float = 0.6
    """The longest wave vector in a molecule, in 1/Å."""
    ewald_spacing: Annotated[float, Within(1e-3, 10)] = 0.2
    """The spacing of wave vectors along directions that are not periodic, in 1/Å."""
    ewald_orders: tuple[int, ...] = (2, 2, 2)
    """The highest multiple of each reciprocal vector of a cell."""
    ewald_residuals: Annotated[int, Within(0, 16)] = 0
    """Residual layers after the sum."""

    def __post_init__(self) -> None:
        shortest, longest = self.ewald_spacing, LONGEST_ORDER * self.ewald_spacing
        if not shortest <= self.ewald_cutoff <= longest:
            raise OptionError(f"ewald_cutoff is {self.ewald_cutoff}, but must lie between {shortest} and {longest:g}.")
        check_grid("ewald_orders", self.ewald_orders, points=[2 * order + 1 for order in self.ewald_orders])


def half_grid(orders: tuple[int, ...]) -> Tensor:  # [waves, 3]
    """One of each pair ±n with |n_a| ≤ orders[a], without 0: the first half of the grid in row-major order."""
    grid = list(product(*(range(-order, order + 1) for order in orders)))
    return torch.tensor(grid[: len(grid) // 2])


class EwaldState(NamedTuple):
    waves: Tensor  # [structures, most atoms, 2 × waves] d cos(k·r), then d sin(k·r); zero where there is no atom
    filters: Tensor  # [structures, 2 × waves, RANK]
    slot: Tensor  # [atoms] each atom's row in the padded layout


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.network = nn.Sequential(*perceptron([channels] * 3), Silu(channels))

    def forward(self, x: Tensor) -> Tensor:  # [atoms, channels]
        return (x + self.network(x)) * 0.5**0.5


class EwaldBlock(nn.Module):
    def __init__(self, channels: int, residuals: int) -> None:
        super().__init__()
        self.before = Residual(channels)
        self.up = Linear(RANK, channels, MESSAGE_SCALE)
        self.output = Linear(channels, channels)
        self.after = nn.Sequential(Silu(channels), *(Residual(channels) for _ in range(residuals)))

    def messages(self, z: Tensor, state: EwaldState) -> Tensor:  # [atoms, channels]
        structures, most, _ = state.waves.shape
        padded = z.new_zeros(structures * most, z.shape[1]).index_copy(0, state.slot, z).view(structures, most, -1)
        factors = state.waves.mT @ padded
        return (state.waves @ (factors * self.up(state.filters))).flatten(0, 1).index_select(0, state.slot)

    def forward(self, scalars: Tensor, state: EwaldState) -> Tensor:  # [atoms, channels]
        return self.after(self.output(self.messages(self.before(scalars), state)))


class Ewald(LongRange):
    """A molecule's filter is a function of |k|. A cell's belongs to the integers n of k = n·b."""

    open_orders: Tensor
    cell_orders: Tensor

    def __init__(self, options: EwaldOptions, *, backbone: Backbone, cutoff: float) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.options = options
        radius = options.ewald_cutoff / options.ewald_spacing + 1e-6  # 0.6 / 0.2 falls just short of 3
        cube = half_grid((int(radius),) * 3)
        self.register_buffer("open_orders", cube[cube.square().sum(1) <= int(radius**2)], persistent=False)
        self.register_buffer("cell_orders", half_grid(options.ewald_orders), persistent=False)
        self.open_filter = Linear(GAUSSIANS, RANK, GAUSSIANS**0.5)  # few Gaussians are on at once
        self.cell_filter = nn.Parameter(torch.randn(len(self.cell_orders), RANK))
        self.blocks = nn.ModuleDict(
            {
                str(layer): EwaldBlock(backbone.layer_irreps[layer].count(SCALAR), options.ewald_residuals)
                for layer in options.followed_layers
            }
        )

    def start(self, batch: Batch, edges: Edges, features: Features) -> EwaldState:
        periodic, dtype = batch.pbc[batch.structure], self.cell_filter.dtype
        angles = find_frame(batch).coordinates * torch.where(
            periodic, 2 * pi, batch.cell.new_tensor(self.options.ewald_spacing)
        )
        # sin(u) / u with u = Δk x / 2: the mean of a plane wave over a voxel of the grid.
        damping = _sinc(angles * ~periodic / 2).prod(1, keepdim=True)

        counts = (
            torch.arange(len(angles), device=angles.device) - (batch.sizes.cumsum(0) - batch.sizes)[batch.structure]
        )
        most, in_cell = int(batch.sizes.max()), batch.pbc.any(1)
        slot = batch.structure * most + counts
        waves, filters = [], []
        for chosen, orders, make_filter in (
            (~in_cell, self.open_orders, self._open_filters),
            (in_cell, self.cell_orders, self._cell_filters),
        ):
            if chosen.any():
                phases, weight = angles @ orders.to(angles.dtype).T, damping * chosen[batch.structure, None]
                waves += [(weight * phases.cos()).to(dtype), (weight * phases.sin()).to(dtype)]
                filters += [make_filter(batch.pbc)] * 2
        joined = torch.cat(waves, dim=1)
        padded = joined.new_zeros(len(batch) * most, joined.shape[1]).index_copy(0, slot, joined)
        return EwaldState(padded.view(len(batch), most, -1), torch.cat(filters, dim=1), slot)

    def _open_filters(self, pbc: Tensor) -> Tensor:  # [structures, waves, RANK]
        length = self.open_orders.to(self.cell_filter.dtype).norm(dim=1, keepdim=True) * self.options.ewald_spacing
        u = length / (self.options.ewald_cutoff + BASIS_MARGIN)
        gaussians = torch.exp(-0.5 * (u * (GAUSSIANS - 1) - torch.arange(GAUSSIANS).to(u)).square())
        return self.open_filter(gaussians * envelope(1 - u, 5)).expand(len(pbc), -1, -1)

    def _cell_filters(self, pbc: Tensor) -> Tensor:  # [structures, waves, RANK]
        """Even along the open axes of a slab or a wire, whose signs are arbitrary."""
        half = self.cell_filter
        grid = torch.cat([half, half.new_zeros(1, RANK), half.flip(0)])
        grid = grid.view(1, *(2 * order + 1 for order in self.options.ewald_orders), RANK)
        for axis in range(3):
            grid = torch.where(pbc[:, axis].view(-1, 1, 1, 1, 1), grid, (grid + grid.flip(1 + axis)) / 2)
        return grid.flatten(1, 3)[:, : len(half)]

    def exchange(
        self, layer: int, features: Features, local: LayerOutput, state: EwaldState
    ) -> tuple[Features, EwaldState]:
        if str(layer) not in self.blocks:
            return local.features, state
        update = self.blocks[str(layer)](features[SCALAR].flatten(1), state)  # beside the layer: it reads its input
        return local.features | {SCALAR: local.features[SCALAR] + update[:, None]}, state

    def check(self, batch: Batch, domain: Domain | None) -> None:
        check_frame(batch, domain, self.cutoff)

    def become_identity(self) -> None:
        for block in self.blocks.children():
            nn.init.zeros_(block.get_parameter("output.weight"))


def _sinc(u: Tensor) -> Tensor:
    """By its series near 0, where the derivative of sin(u) / u is all rounding error."""
    small = u.abs() < 1e-2
    safe = torch.where(small, 1.0, u)
    return torch.where(small, 1 - u**2 / 6 + u**4 / 120, safe.sin() / safe)
