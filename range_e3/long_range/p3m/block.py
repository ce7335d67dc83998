"""Neural P3M (Wang et al., NeurIPS 2024): scalars on a mesh, mixed by a Fourier operator and exchanged with atoms."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.kernels import Kernel, Rows
from backbones.layers.geometry import CosineGeometry
from backbones.layers.norm import LayerNorm
from backbones.linear import Linear, two_layers
from data_lmdb import Batch
from range_e3.long_range.axes import check_axes
from range_e3.long_range.base import LongRange
from range_e3.long_range.domain import Domain
from range_e3.long_range.p3m.mesh import check_coverage, mesh_pairs
from range_e3.long_range.p3m.options import P3MOptions

GAUSSIANS = 32
QUIET_START = 0.1  # of what the mesh adds to the atoms, so that a new model starts close to its backbone
MESH_AXES = (0, 1, 2)


class MeshState(NamedTuple):
    """The pairs of atoms and points, and the scalars on the mesh, which alone change from layer to layer."""

    atom: Tensor  # [pairs]
    point: Tensor  # [pairs]
    nearness: Tensor  # [pairs, 1] c(d), the cosine cutoff
    basis: Tensor  # [pairs, GAUSSIANS] of d
    pbc: Tensor  # [structures, 3]
    mesh: Tensor  # [structures × points, channels]


@dataclass(frozen=True)
class TransferFormula:
    """Σ_s f(d_st) c(d_st) x_s, from each sender s to its receiver t. A row is a pair."""

    def __call__(self, rows: Rows) -> None:
        weight = rows.read("filter") * rows.read("nearness", channelwise=False)
        rows.add("sums", weight * rows.read("values", at="sender"), at="receiver")


class Transfer(nn.Module):
    """A SchNet convolution from atoms to points, or back, and a layer norm. It narrows `channels` to `width`.

    y_t = LN(MLP(Σ_s f(d_st) c(d_st) W x_s)), with a learned filter f of the distance d.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.filter = two_layers(GAUSSIANS, width, width)
        self.before = Linear(channels, width)
        self.kernel = Kernel(TransferFormula(), width)
        self.after = two_layers(width, channels, channels)
        self.norm = LayerNorm(channels)

    def forward(
        self,
        values: Tensor,  # [senders, channels]
        state: MeshState,
        sender: Tensor,  # [pairs]
        receiver: Tensor,  # [pairs]
        receivers: int,
    ) -> Tensor:  # [receivers, channels]
        results = self.kernel(
            receivers,
            filter=self.filter(state.basis),
            nearness=state.nearness,
            values=self.before(values),
            sender=sender,
            receiver=receiver,
        )
        return self.norm(self.after(results["sums"]))


class MeshConvolution(nn.Module):
    """v_p = Σ_q u_q K_(p - q) over the points of `mesh`, circular. Each offset has a free `width` × `width` matrix."""

    def __init__(self, mesh: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.mesh = mesh
        self.weight = nn.Parameter(torch.randn(*mesh, width, width))
        self.scale = (prod(mesh) * width) ** -0.5

    def forward(
        self,
        u: Tensor,  # [structures, *mesh, width]
        pbc: Tensor,  # [structures, 3]
    ) -> Tensor:  # like `u`
        """As a product of Fourier transforms. Structures with the same periodic axes share their K."""
        spectrum = torch.fft.rfftn(u.movedim(0, 3), dim=MESH_AXES)  # [*modes, structures, width]
        mixed = torch.zeros_like(spectrum)
        for periodic in {tuple(flags) for flags in pbc.tolist()}:
            chosen = (pbc == pbc.new_tensor(periodic)).all(1, keepdim=True)
            transfer = torch.fft.rfftn(self._matrices(periodic), dim=MESH_AXES)
            mixed = mixed + torch.where(chosen, spectrum, 0.0) @ transfer
        return torch.fft.irfftn(mixed, s=self.mesh, dim=MESH_AXES).movedim(3, 0)

    def _matrices(self, periodic: tuple[bool, ...]) -> Tensor:  # [*mesh, width, width]
        """K, made even along each open axis, since the sign of such an axis is arbitrary."""
        matrices = self.weight * self.scale
        for axis in MESH_AXES:
            if not periodic[axis]:
                mirrored = matrices.flip(axis).roll(1, axis)  # the offset 0 stays in its place
                matrices = (matrices + mirrored) * 0.5**0.5
        return matrices


class MeshBlock(nn.Module):
    """One layer's exchange between atoms and the points of `mesh`, which all have `channels` scalars.

    With the scalars x of the points, and the layer's increment Δh of the atoms' scalars:

        u = MLP(LN(x))      y = MLP(K ∗ u + skip u)      h ← h + to_atoms(y)      x ← x + y + to_mesh(Δh)
    """

    def __init__(self, channels: int, mesh: tuple[int, ...]) -> None:
        super().__init__()
        width = _half(channels)
        self.lift = nn.Sequential(LayerNorm(channels), two_layers(channels, width, width))
        self.convolution = MeshConvolution(mesh, width)
        self.skip = nn.Parameter(torch.ones(width))
        self.project = two_layers(width, width, channels)  # its first bias is also the convolution's
        self.to_atoms = Transfer(channels, width)
        self.to_mesh = Transfer(channels, width)
        nn.init.constant_(self.to_atoms.norm.weight, QUIET_START)

    def forward(self, increment: Tensor, state: MeshState) -> tuple[Tensor, MeshState]:  # [atoms, channels] both
        """From Δh, what the atoms' scalars gain, and the state with the new x."""
        u = self.lift(state.mesh)
        on_grid = u.view(len(state.pbc), *self.convolution.mesh, -1)
        convolved = self.convolution(on_grid, state.pbc).reshape(u.shape)
        mixed = self.project(convolved + self.skip * u)

        update = self.to_atoms(mixed, state, sender=state.point, receiver=state.atom, receivers=len(increment))
        from_atoms = self.to_mesh(increment, state, sender=state.atom, receiver=state.point, receivers=len(mixed))
        return update, state._replace(mesh=state.mesh + mixed + from_atoms)


class NeuralP3M(LongRange):
    """A `MeshBlock` after each layer of `backbone` that `options` names. `cutoff` (Å) is the backbone's.

    docs/rivals.md compares it with the original.
    """

    def __init__(self, options: P3MOptions, *, backbone: Backbone, cutoff: float) -> None:
        super().__init__()
        assert options.mesh is not None
        self.cutoff = cutoff
        self.options = options
        self.mesh = options.mesh
        channels = backbone.layer_irreps[0].count(SCALAR)
        self.geometry = Kernel(CosineGeometry(0, GAUSSIANS, "gaussian"))
        self.empty = nn.Parameter(torch.randn(channels))  # a point with no atom in reach
        self.blocks = nn.ModuleDict({str(layer): MeshBlock(channels, self.mesh) for layer in options.followed_layers})
        self.norm = LayerNorm(channels)
        self.output = two_layers(channels, _half(channels), 1, QUIET_START)

    def start(self, batch: Batch, edges: Edges, features: Features) -> MeshState:
        """x_p = (empty + Σ_i c(d_ip) h_i) / (1 + Σ_i c(d_ip)): a mean of the atoms, which none enters with a jump."""
        scalars = features[SCALAR].flatten(1)
        pairs = mesh_pairs(batch, self.mesh, self.options.mesh_cutoff)

        # The backbones' geometry takes vectors in cutoffs, and its harmonic of degree 0 is the cosine cutoff.
        scaled = (pairs.distance / self.options.mesh_cutoff).to(scalars.dtype)
        along_x = nn.functional.pad(scaled[:, None], (0, 2))
        geometry = self.geometry(vectors=along_x)
        nearness = geometry["harmonics"]
        basis = geometry["basis"] * GAUSSIANS**0.5  # few Gaussians are on at once

        points = len(batch) * prod(self.mesh)
        weighted = nearness * scalars.index_select(0, pairs.atom)
        sums = self.empty.expand(points, -1).index_add(0, pairs.point, weighted)
        totals = nearness.new_ones(points, 1).index_add(0, pairs.point, nearness)
        return MeshState(pairs.atom, pairs.point, nearness, basis, batch.pbc, mesh=sums / totals)

    def exchange(
        self, layer: int, features: Features, local: LayerOutput, state: MeshState
    ) -> tuple[Features, MeshState]:
        if str(layer) not in self.blocks:
            return local.features, state
        scalars = local.features[SCALAR]
        increment = (scalars - features[SCALAR]).flatten(1)
        update, state = self.blocks[str(layer)](increment, state)
        return local.features | {SCALAR: scalars + update[:, None]}, state

    def energy(self, state: MeshState) -> Tensor:
        """Σ_p MLP(LN(x_p)) over each structure's points."""
        of_points = self.output(self.norm(state.mesh))
        return of_points.view(len(state.pbc), -1).sum(1)

    def check(self, batch: Batch, domain: Domain | None) -> None:
        check_axes(batch, domain, self.cutoff)
        check_coverage(batch, self.mesh, self.options.mesh_cutoff)

    def become_identity(self) -> None:
        writers = nn.ModuleList(block.get_submodule("to_atoms.norm") for block in self.blocks.children())
        writers.append(self.output[-1])
        for weight in writers.parameters():
            nn.init.zeros_(weight)


def _half(channels: int) -> int:
    return (channels + 1) // 2
