"""The box that a mesh fills: the periodic cell vectors, and then one at right angles for each open direction."""

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import normalize

from range_e3.constants import constant
from range_e3.lattice import determinant


def periodic_vectors(cell: Tensor, axes: tuple[int, ...]) -> Tensor:  # [structures, 3, 3] → [structures, axes, 3]
    """The rows of `cell` that belong to the periodic `axes`."""
    if len(axes) == 3:
        return cell
    return cell.index_select(1, constant(axes, like=cell.new_empty(0, dtype=torch.int64)))


def open_directions(periodic: Tensor) -> Tensor:  # [structures, axes, 3] → [structures, 3 - axes, 3]
    """Unit vectors at right angles to the `periodic` vectors and to each other."""
    structures, axes, _ = periodic.shape
    unit_vectors = torch.eye(3, dtype=periodic.dtype, device=periodic.device)
    if axes == 0:
        return unit_vectors.expand(structures, 3, 3)
    if axes == 1:
        along = periodic[:, 0]
        least_parallel = unit_vectors[along.abs().argmin(1)]
        across = cross(along, least_parallel)
        return normalize(torch.stack([across, cross(along, across)], dim=1), dim=2)
    if axes == 2:
        return normalize(cross(periodic[:, :1], periodic[:, 1:]), dim=2)
    return periodic[:, :0]


class Box:
    """The `periodic` vectors [structures, axes, 3], and for each open direction one of its `open_lengths` (Å).

    `vectors` holds them as rows a_n, and `dual` the b_m with b_m · a_n = δ_mn. Both are [structures, 3, 3].
    """

    def __init__(self, periodic: Tensor, open_lengths: tuple[float, ...]) -> None:
        self.periodic_axes = periodic.shape[1]
        self.open_lengths = open_lengths
        self.vectors = periodic
        if open_lengths:
            lengths = constant(open_lengths, like=periodic)
            self.vectors = torch.cat([periodic, open_directions(periodic) * lengths[:, None]], dim=1)

        signed_volume = determinant(self.vectors)
        cofactors = cross(self.vectors.roll(-1, dims=1), self.vectors.roll(-2, dims=1))
        self.dual = cofactors / signed_volume[:, None, None]
        self.volume = signed_volume.abs()  # [structures] Å³
