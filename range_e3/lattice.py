"""The periodic directions of each structure, however many there are, and the offsets along the others."""

import torch
from torch import Tensor

from data_lmdb import Batch


def determinant(matrices: Tensor) -> Tensor:  # [structures, 3, 3] → [structures]
    """In closed form: torch.linalg checks its results, for which a GPU's host would wait."""
    return (matrices[:, 0] * torch.linalg.cross(matrices[:, 1], matrices[:, 2])).sum(1)


class Lattice:
    def __init__(self, batch: Batch) -> None:
        self.pbc = batch.pbc
        self.vectors = batch.cell * batch.pbc[:, :, None]  # [structures, 3, 3]; zero rows where not periodic
        gram = self.vectors @ self.vectors.mT + torch.diag_embed(~batch.pbc)
        self._squared_volume = determinant(gram)
        cofactors = torch.linalg.cross(gram.roll(-1, 1), gram.roll(-2, 1))
        self.dual = cofactors @ self.vectors / self._squared_volume[:, None, None]  # rows b with b_m · a_n = δ_mn

    def size(self) -> Tensor:  # [structures] Å
        """The cube root of the volume; for a slab the root of the area, for a wire the period."""
        return self._squared_volume ** (0.5 / self.pbc.sum(1).clamp(min=1).to(self.dual.dtype))

    def open_projector(self) -> Tensor:  # [structures, 3, 3]
        """Onto the directions that are not periodic. In bulk it is exactly zero, not rounding noise."""
        return (torch.eye(3, device=self.pbc.device) - self.vectors.mT @ self.dual) * ~self.pbc.all(1)[:, None, None]


def structure_mean(values: Tensor, batch: Batch) -> Tensor:  # [atoms, k] → [structures, k]
    if len(batch) == 1:
        return values.mean(0, keepdim=True)
    return values.new_zeros(len(batch), values.shape[1]).index_add(0, batch.structure, values) / batch.sizes[:, None]


def centroid_offsets(batch: Batch) -> Tensor:  # [atoms, 3] Å, float64
    """r_i - centroid, projected onto the directions that are not periodic: all for a molecule, none in bulk."""
    if batch.pbc.is_cpu and batch.pbc.all():
        return torch.zeros_like(batch.positions)
    means = structure_mean(batch.positions, batch)
    offsets = batch.positions - (means if len(batch) == 1 else means.index_select(0, batch.structure))
    if not batch.may_be_periodic:
        return offsets
    return (offsets[:, None] @ Lattice(batch).open_projector()[batch.structure])[:, 0]
