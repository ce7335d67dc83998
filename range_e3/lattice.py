"""The periodic directions of each structure, however many there are, and the offsets along the others."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from data_lmdb import Batch


def determinant(matrices: Tensor) -> Tensor:  # [structures, 3, 3] → [structures]
    """a · (b × c) of the rows. torch.linalg checks its results, for which a GPU's host would wait."""
    return (matrices[:, 0] * torch.linalg.cross(matrices[:, 1], matrices[:, 2])).sum(1)


class Lattice:
    """The periodic cell vectors a_n of each structure of `batch`, and their duals b_m with b_m · a_n = δ_mn.

    `vectors` and `dual` hold them as the rows of A and B, each [structures, 3, 3]. The row of a direction that is not
    periodic is zero in both. B = G⁻¹ A, where G = A Aᵀ has a 1 on its diagonal for each such direction, so that one
    formula serves bulk, slabs, wires and molecules.
    """

    def __init__(self, batch: Batch) -> None:
        self.pbc = batch.pbc
        self.vectors = torch.where(batch.pbc[:, :, None], batch.cell, 0.0)

        open_diagonal = torch.diag_embed(~batch.pbc).to(self.vectors.dtype)
        gram = self.vectors @ self.vectors.mT + open_diagonal
        self._squared_volume = determinant(gram)
        cofactors = torch.linalg.cross(gram.roll(-1, dims=1), gram.roll(-2, dims=1))  # G⁻¹ det G, as G is symmetric
        self.dual = cofactors @ self.vectors / self._squared_volume[:, None, None]

    def size(self) -> Tensor:  # [structures] Å
        """The cube root of the volume; for a slab the root of the area, for a wire the period."""
        dimensions = self.pbc.count_nonzero(dim=1).clamp(min=1).to(self.dual.dtype)
        return self._squared_volume ** (0.5 / dimensions)

    def open_projector(self) -> Tensor:  # [structures, 3, 3]
        """1 - Aᵀ B, onto the directions that are not periodic. In bulk it is exactly zero, not rounding noise."""
        projector = torch.eye(3, device=self.pbc.device) - self.vectors.mT @ self.dual
        is_bulk = self.pbc.all(dim=1)
        return projector.masked_fill(is_bulk[:, None, None], 0.0)


def open_across_vacuum(batch: Batch, width: float) -> Batch:
    """The same structures, without gradients, and not periodic along a cell vector that crosses an empty layer.

    The layer must be wider than `width` (Å). The atoms move by whole cell vectors, to lie together about a
    point inside the cell.
    """
    positions, pbcs = [], []
    for _, own_positions, cell, pbc in batch.geometries():
        is_periodic = pbc.copy()
        dual = np.linalg.pinv(cell * pbc[:, None]).T
        for axis in np.flatnonzero(pbc):
            fractions = own_positions @ dual[axis]
            layers = np.sort(fractions % 1)
            gaps = np.diff(layers, append=layers[0] + 1)
            if gaps.max() > width * np.linalg.norm(dual[axis]):
                centre = (layers[gaps.argmax()] + gaps.max() / 2 + 0.5) % 1  # of the atoms, opposite the layer's
                own_positions = own_positions - np.outer(np.round(fractions - centre), cell[axis])
                is_periodic[axis] = False
        positions.append(own_positions)
        pbcs.append(is_periodic)
    return replace(
        batch,
        positions=batch.positions.new_tensor(np.concatenate(positions)),
        pbc=batch.pbc.new_tensor(np.array(pbcs)),
        pairs=None,
    )


def structure_mean(values: Tensor, batch: Batch) -> Tensor:  # [atoms, k] → [structures, k]
    """The mean of `values` over the atoms of each structure of `batch`."""
    if len(batch) == 1:
        return values.mean(0, keepdim=True)
    sums = values.new_zeros(len(batch), values.shape[1]).index_add(0, batch.structure, values)
    return sums / batch.sizes[:, None]


def centroid_offsets(batch: Batch) -> Tensor:  # [atoms, 3] Å, float64
    """r_i - centroid, projected onto the directions that are not periodic: all for a molecule, none in bulk."""
    if batch.pbc.is_cpu and batch.pbc.all():  # on a GPU the question would cost more than the answer saves
        return torch.zeros_like(batch.positions)

    centroids = structure_mean(batch.positions, batch)
    if len(batch) > 1:
        centroids = centroids.index_select(0, batch.structure)
    offsets = batch.positions - centroids
    if not batch.is_periodic:
        return offsets

    projectors = Lattice(batch).open_projector().index_select(0, batch.structure)
    return (offsets[:, None] @ projectors)[:, 0]
