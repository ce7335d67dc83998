"""Neural P3M (Wang et al., NeurIPS 2024): scalars on a mesh, mixed by a Fourier operator and exchanged with atoms."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones import SCALAR, Backbone, Edges, Features, LayerOutput
from backbones.kernels import Kernel, Rows
from backbones.layers.geometry import CosineGeometry
from backbones.linear import Linear, two_layers
from data_lmdb import Batch
from range_e3.long_range.axes import check_frame
from range_e3.long_range.base import LongRange
from range_e3.long_range.domain import Domain
from range_e3.long_range.p3m.mesh import check_coverage, mesh_pairs
from range_e3.long_range.p3m.options import P3MOptions

GAUSSIANS = 32
QUIET_START = 0.1  # of what the mesh adds to the atoms, so that a new model starts close to its backbone
AXES = (0, 1, 2)


class MeshState(NamedTuple):
    atom: Tensor  # [pairs]
    point: Tensor  # [pairs]
    nearness: Tensor  # [pairs, 1] the cosine cutoff
    basis: Tensor  # [pairs, GAUSSIANS]
    pbc: Tensor  # [structures, 3]
    mesh: Tensor  # [structures × points, channels]


@dataclass(frozen=True)
class TransferFormula:
    """Σ_s f(d_st) c(d_st) x_s, from each sender s to its receiver t."""

    def __call__(self, rows: Rows) -> None:
        weight = rows.read("filter") * rows.read("nearness", channelwise=False)
        rows.add("sums", weight * rows.read("values", at="sender"), at="receiver")


class Transfer(nn.Module):
    """A SchNet convolution from atoms to points, or back, and a layer norm."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.filter = two_layers(GAUSSIANS, width, width)
        self.before = Linear(channels, width)
        self.kernel = Kernel(TransferFormula(), width)
        self.after = two_layers(width, channels, channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, values: Tensor, state: MeshState, sender: Tensor, receiver: Tensor, receivers: int) -> Tensor:
        weights = {"filter": self.filter(state.basis), "nearness": state.nearness}
        summed = self.kernel(receivers, values=self.before(values), sender=sender, receiver=receiver, **weights)["sums"]
        return self.norm(self.after(summed))


class MeshConvolution(nn.Module):
    """v_p = Σ_q u_q K_(p - q), circular, with a free matrix for each offset and so for each Fourier mode."""

    def __init__(self, mesh: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(*mesh, width, width))
        self.mesh, self.scale = mesh, (prod(mesh) * width) ** -0.5

    def forward(self, u: Tensor, pbc: Tensor) -> Tensor:  # [structures, *mesh, width], [structures, 3]
        spectrum = torch.fft.rfftn(u.movedim(0, 3), dim=AXES)  # [*modes, structures, width]
        mixed = torch.zeros_like(spectrum)
        for pattern in {tuple(row) for row in pbc.tolist()}:
            kernel = self.weight * self.scale
            for axis in (axis for axis in AXES if not pattern[axis]):  # even, since this axis has an arbitrary sign
                kernel = (kernel + kernel.flip(axis).roll(1, axis)) * 0.5**0.5
            chosen = (pbc == pbc.new_tensor(pattern)).all(1, keepdim=True)
            mixed = mixed + (spectrum * chosen) @ torch.fft.rfftn(kernel, dim=AXES)
        return torch.fft.irfftn(mixed, s=self.mesh, dim=AXES).movedim(3, 0)


class MeshBlock(nn.Module):
    def __init__(self, channels: int, mesh: tuple[int, ...]) -> None:
        super().__init__()
        width = (channels + 1) // 2
        self.lift = nn.Sequential(nn.LayerNorm(channels), two_layers(channels, width, width))
        self.convolution = MeshConvolution(mesh, width)
        self.skip = nn.Parameter(torch.ones(width))
        self.project = two_layers(width, width, channels)  # its first bias is also the convolution's
        self.to_atoms, self.to_mesh = Transfer(channels, width), Transfer(channels, width)
        nn.init.constant_(self.to_atoms.norm.weight, QUIET_START)

    def forward(self, increment: Tensor, state: MeshState) -> tuple[Tensor, MeshState]:  # [atoms, channels] both
        u = self.lift(state.mesh)
        v = self.convolution(u.view(len(state.pbc), *self.convolution.mesh, -1), state.pbc).reshape(u.shape)
        mixed = self.project(v + self.skip * u)
        update = self.to_atoms(mixed, state, state.point, state.atom, len(increment))
        mesh = state.mesh + mixed + self.to_mesh(increment, state, state.atom, state.point, len(mixed))
        return update, state._replace(mesh=mesh)


class NeuralP3M(LongRange):
    def __init__(self, options: P3MOptions, *, backbone: Backbone, cutoff: float) -> None:
        super().__init__()
        self.cutoff = cutoff
        self.options, channels = options, backbone.layer_irreps[0].count(SCALAR)
        assert options.mesh is not None
        self.mesh = options.mesh
        self.geometry = Kernel(CosineGeometry(0, GAUSSIANS, "gaussian"))
        self.empty = nn.Parameter(torch.randn(channels))  # a point with no atom in reach
        layers = options.followed_layers
        self.blocks = nn.ModuleDict({str(layer): MeshBlock(channels, self.mesh) for layer in layers})
        self.norm = nn.LayerNorm(channels)
        self.output = two_layers(channels, (channels + 1) // 2, 1, QUIET_START)

    def start(self, batch: Batch, edges: Edges, features: Features) -> MeshState:
        scalars, points = features[SCALAR].flatten(1), len(batch) * prod(self.mesh)
        atom, point, distance = mesh_pairs(batch, self.mesh, self.options.mesh_cutoff)
        vectors = nn.functional.pad((distance / self.options.mesh_cutoff).to(scalars.dtype)[:, None], (0, 2))
        geometry = self.geometry(vectors=vectors)
        nearness, basis = geometry["harmonics"], geometry["basis"]
        # The mean of the atoms in reach, weighted so that none enters with a jump.
        total = self.empty.expand(points, -1).index_add(0, point, nearness * scalars.index_select(0, atom))
        mesh = total / nearness.new_ones(points, 1).index_add(0, point, nearness)
        return MeshState(atom, point, nearness, basis * GAUSSIANS**0.5, batch.pbc, mesh)

    def exchange(
        self, layer: int, features: Features, local: LayerOutput, state: MeshState
    ) -> tuple[Features, MeshState]:
        if str(layer) not in self.blocks:
            return local.features, state
        scalars = local.features[SCALAR]
        update, state = self.blocks[str(layer)]((scalars - features[SCALAR]).flatten(1), state)
        return local.features | {SCALAR: scalars + update[:, None]}, state

    def energy(self, state: MeshState) -> Tensor:
        return self.output(self.norm(state.mesh)).view(len(state.pbc), -1).sum(1)

    def check(self, batch: Batch, domain: Domain | None) -> None:
        check_frame(batch, domain, self.cutoff)
        check_coverage(batch, self.mesh, self.options.mesh_cutoff)

    def become_identity(self) -> None:
        writers = [self.output[-1], *(block.get_submodule("to_atoms.norm") for block in self.blocks.children())]
        for weight in nn.ModuleList(writers).parameters():
            nn.init.zeros_(weight)
