"""A mesh over each structure, and the pairs between its points and the atoms. It moves smoothly with them."""

from typing import NamedTuple

import torch
from torch import Tensor

from data_lmdb import Batch, InputError
from range_e3.long_range.axes import find_axes

SMALLEST_MESH = (3, 3, 3)  # by default
PADDING = 0.5  # Å on each side of the bounding box
SHARPNESS = 4.0  # 1/Å, of the soft maximum that stands for the outermost atom
SOFTENING = 0.01  # Å² under the root of a distance, since an atom can pass through a point


class MeshPairs(NamedTuple):
    """Each atom with each point of its structure's mesh, or image of one, that is within the cutoff."""

    atom: Tensor  # [pairs]
    point: Tensor  # [pairs] counted through the batch; row-major within a structure
    distance: Tensor  # [pairs] Å


class _Box(NamedTuple):
    """What the mesh divides: the cell where that is periodic, and bounds of the atoms along the principal axes."""

    vectors: Tensor  # [structures, 3, 3] rows, Å
    fractions: Tensor  # [atoms, 3] the atoms' positions in those vectors


class _Images(NamedTuple):
    atom: Tensor  # [pairs]
    point: Tensor  # [pairs] within the structure
    fractions: Tensor  # [pairs, 3] where that image of the point lies in the box


def covering_mesh(batch: Batch, cutoff: float) -> tuple[int, ...]:
    """The points along each axis that give every structure of `batch` a spacing of at most `cutoff` (Å).

    The corners of a rectangular voxel then lie well within the cutoff of its point.
    """
    longest_sides = _box(batch).vectors.norm(dim=2).amax(0)
    needed = (longest_sides / cutoff).ceil().long().tolist()
    return tuple(max(points, smallest) for points, smallest in zip(needed, SMALLEST_MESH, strict=True))


@torch.no_grad()
def check_coverage(batch: Batch, mesh: tuple[int, ...], cutoff: float) -> None:
    """Refuse `batch` if an atom has no point of `mesh` within `cutoff` (Å), since no message would reach it."""
    covered = mesh_pairs(batch, mesh, cutoff).atom.unique()
    missed = len(batch.positions) - len(covered)
    if missed > 0:
        raise InputError(
            f"{missed} of its atoms have no point of the {list(mesh)} mesh within {cutoff:g} Å. Train with "
            f"model.mesh {list(covering_mesh(batch, cutoff))} or a larger model.mesh_cutoff, or use masters."
        )


def mesh_pairs(batch: Batch, mesh: tuple[int, ...], cutoff: float) -> MeshPairs:
    """Lay `mesh` points along the axes of each structure of `batch`, and pair them with atoms within `cutoff` (Å).

    The distance is √(d² + SOFTENING). It is differentiable through the atoms, the axes and the box.
    """
    box = _box(batch)
    voxel_centres = [(torch.arange(count).to(box.vectors) + 0.5) / count for count in mesh]
    points = torch.cartesian_prod(*voxel_centres)  # [points, 3] fractions
    images = _images_within(cutoff, points, box, batch)

    structure = batch.structure[images.atom]
    steps = images.fractions - box.fractions.index_select(0, images.atom)
    vectors = (steps[:, :, None] * box.vectors.index_select(0, structure)).sum(1)
    distance = (vectors.square().sum(1) + SOFTENING).sqrt()
    return MeshPairs(images.atom, point=structure * len(points) + images.point, distance=distance)


def _box(batch: Batch) -> _Box:
    axes = find_axes(batch)
    high = _soft_maximum(axes.coordinates, batch) + PADDING
    low = -_soft_maximum(-axes.coordinates, batch) - PADDING
    # Along a periodic axis the coordinates are fractions already.
    origin = torch.where(batch.pbc, 0.0, low)
    width = torch.where(batch.pbc, 1.0, high - low)
    fractions = (axes.coordinates - origin[batch.structure]) / width[batch.structure]
    return _Box(axes.vectors * width[:, :, None], fractions)


@torch.no_grad()
def _images_within(cutoff: float, points: Tensor, box: _Box, batch: Batch) -> _Images:
    """Try each point's nearest image for each atom, and as many shifts of it by whole cells as could be in reach."""
    periodic = batch.pbc[batch.structure, None]  # [atoms, 1, 3]
    atoms = box.fractions[:, None]
    nearest = torch.where(periodic, points - (points - atoms).round(), points)  # [atoms, points, 3]
    box_vectors = box.vectors[batch.structure]

    found = []
    for shift in _cell_shifts(cutoff, box, batch.pbc):
        vectors = (nearest + shift - atoms) @ box_vectors
        close = vectors.square().sum(2) < cutoff**2
        is_an_image = (periodic | (shift == 0)).all(2)
        atom, point = (close & is_an_image).nonzero(as_tuple=True)
        found.append(_Images(atom, point, nearest[atom, point] + shift))
    return _Images(
        atom=torch.cat([part.atom for part in found]),
        point=torch.cat([part.point for part in found]),
        fractions=torch.cat([part.fractions for part in found]),
    )


def _cell_shifts(cutoff: float, box: _Box, pbc: Tensor) -> Tensor:  # [shifts, 3]
    """The nearest image is at most half a cell away, so an image n cells from it is at least |n| - ½ away."""
    cutoff_in_cells = cutoff * torch.linalg.inv(box.vectors).norm(dim=1)  # across each pair of faces
    needed = torch.where(pbc, (cutoff_in_cells + 0.5).floor(), 0.0)
    along_each_axis = [torch.arange(-most, most + 1).to(box.vectors) for most in needed.amax(0).tolist()]
    return torch.cartesian_prod(*along_each_axis)


def _soft_maximum(values: Tensor, batch: Batch) -> Tensor:  # [atoms, 3] → [structures, 3]
    """ln(Σ_i exp(s x_i)) / s over each structure's atoms, with the sharpness s."""
    zeros = values.new_zeros(len(batch), 3)
    index = batch.structure[:, None].expand(-1, 3)
    largest = zeros.scatter_reduce(0, index, values.detach(), "amax", include_self=False)
    terms = torch.exp(SHARPNESS * (values - largest[batch.structure]))  # less the largest, or they could overflow
    return largest + zeros.index_add(0, batch.structure, terms).log() / SHARPNESS
