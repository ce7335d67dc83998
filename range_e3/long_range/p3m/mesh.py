"""A mesh over each structure, and the pairs between its points and the atoms. It moves smoothly with them."""

from typing import NamedTuple

import torch
from torch import Tensor

from data_lmdb import Batch, InputError
from range_e3.long_range.axes import find_frame

SMALLEST_MESH = (3, 3, 3)  # by default
PADDING = 0.5  # Å on each side of the bounding box
SHARPNESS = 4.0  # 1/Å, of the soft maximum that stands for the outermost atom
SOFTENING = 0.01  # Å² under the root of a distance, since an atom can pass through a point


class MeshPairs(NamedTuple):
    atom: Tensor  # [pairs]
    point: Tensor  # [pairs] counted through the batch; row-major within a structure
    distance: Tensor  # [pairs] Å


def _box(batch: Batch) -> tuple[Tensor, Tensor]:  # [structures, 3, 3] its vectors; [atoms, 3] fractions of them
    """The box is the cell where that is periodic, and bounds the atoms along the other principal axes."""
    axes, coordinates = find_frame(batch)
    high, low = _soft_maximum(coordinates, batch) + PADDING, -_soft_maximum(-coordinates, batch) - PADDING
    low, width = torch.where(batch.pbc, 0.0, low), torch.where(batch.pbc, 1.0, high - low)
    return axes * width[:, :, None], (coordinates - low[batch.structure]) / width[batch.structure]


def covering_mesh(batch: Batch, cutoff: float) -> tuple[int, ...]:
    """With a spacing of at most the cutoff, the corners of a rectangular voxel lie well within reach of its point."""
    needed = (_box(batch)[0].norm(dim=2).amax(0) / cutoff).ceil().long().tolist()
    return tuple(map(max, needed, SMALLEST_MESH))


def check_coverage(batch: Batch, mesh: tuple[int, ...], cutoff: float) -> None:
    with torch.no_grad():
        missed = len(batch.positions) - len(mesh_pairs(batch, mesh, cutoff).atom.unique())
        if missed:
            raise InputError(
                f"{missed} of its atoms have no point of the {list(mesh)} mesh within {cutoff:g} Å. Train with "
                f"model.mesh {list(covering_mesh(batch, cutoff))} or a larger model.mesh_cutoff, or use masters."
            )


def mesh_pairs(batch: Batch, mesh: tuple[int, ...], cutoff: float) -> MeshPairs:
    box, fractions = _box(batch)
    points = torch.cartesian_prod(*((torch.arange(count).to(box) + 0.5) / count for count in mesh))

    with torch.no_grad():
        periodic = batch.pbc[batch.structure, None]
        nearest = points - (points - fractions[:, None]).round() * periodic  # [atoms, points, 3]
        reach = ((cutoff * torch.linalg.inv(box).norm(dim=1) + 0.5).floor() * batch.pbc).amax(0).tolist()
        found = []
        for shift in torch.cartesian_prod(*(torch.arange(-n, n + 1).to(box) for n in reach)):
            squared = ((nearest + shift - fractions[:, None]) @ box[batch.structure]).square().sum(2)
            atom, point = ((squared < cutoff**2) & (periodic | (shift == 0)).all(2)).nonzero(as_tuple=True)
            found.append((atom, point, nearest[atom, point] + shift))
        atom, point, image = map(torch.cat, zip(*found, strict=True))

    structure = batch.structure[atom]
    vectors = ((image - fractions.index_select(0, atom))[:, :, None] * box.index_select(0, structure)).sum(1)
    return MeshPairs(atom, structure * len(points) + point, (vectors.square().sum(1) + SOFTENING).sqrt())


def _soft_maximum(values: Tensor, batch: Batch) -> Tensor:  # [atoms, 3] → [structures, 3]
    zeros, index = values.new_zeros(len(batch), 3), batch.structure[:, None].expand(-1, 3)
    largest = zeros.scatter_reduce(0, index, values.detach(), "amax", include_self=False)
    terms = torch.exp(SHARPNESS * (values - largest[batch.structure]))
    return largest + zeros.index_add(0, batch.structure, terms).log() / SHARPNESS
