"""The periodic directions of each structure, however many there are."""

import torch
from torch import Tensor

from data_lmdb import Batch


class Lattice:
    def __init__(self, batch: Batch) -> None:
        self.pbc = batch.pbc
        self.vectors = batch.cell * batch.pbc[:, :, None]  # [structures, 3, 3]; zero rows where not periodic
        self._gram = self.vectors @ self.vectors.mT + torch.diag_embed(~batch.pbc)
        self.dual = torch.linalg.solve(self._gram, self.vectors)  # rows b with b_m · a_n = δ_mn

    def size(self) -> Tensor:  # [structures] Å
        """The cube root of the volume; for a slab the root of the area, for a wire the period."""
        return torch.linalg.det(self._gram) ** (0.5 / self.pbc.sum(1).clamp(min=1).to(self._gram.dtype))

    def open_projector(self) -> Tensor:  # [structures, 3, 3]
        """Onto the directions that are not periodic. In bulk it is exactly zero, not rounding noise."""
        return (torch.eye(3).to(self.dual) - self.vectors.mT @ self.dual) * ~self.pbc.all(1)[:, None, None]
