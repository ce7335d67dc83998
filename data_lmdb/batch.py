"""Several structures as one set of tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_lmdb.errors import InputError
from data_lmdb.structure import Structure


@dataclass(frozen=True, eq=False)
class Pairs:
    """A half neighbour list: each pair once, with vector = positions[second] - positions[first] + shift @ cell."""

    first: Tensor  # [pairs] atom index in the batch, sorted
    second: Tensor  # [pairs]
    shift: Tensor  # [pairs, 3] whole cells

    def __len__(self) -> int:
        return len(self.first)

    def vectors(self, batch: "Batch") -> Tensor:  # [pairs, 3] Å, float64
        vectors = batch.positions.index_select(0, self.second) - batch.positions.index_select(0, self.first)
        if not batch.may_be_periodic:
            return vectors
        if len(batch) == 1:
            return vectors + self.shift.to(vectors.dtype) @ batch.cell[0]
        return vectors + (self.shift[:, :, None] * batch.cell[batch.structure[self.first]]).sum(1)

    def to(self, device: torch.device | str) -> "Pairs":
        return Pairs(self.first.to(device), self.second.to(device), self.shift.to(device))


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Real numbers are float64. An absent label is zero, and false in its mask."""

    numbers: Tensor  # [atoms]
    positions: Tensor  # [atoms, 3]
    structure: Tensor  # [atoms] index of each atom's structure, sorted
    sizes: Tensor  # [structures] atoms in each
    cell: Tensor  # [structures, 3, 3]
    pbc: Tensor  # [structures, 3]
    charge: Tensor  # [structures]
    spin: Tensor  # [structures]
    energy: Tensor  # [structures]
    forces: Tensor  # [atoms, 3]
    stress: Tensor  # [structures, 3, 3]
    has_energy: Tensor  # [structures]
    has_forces: Tensor  # [structures]
    has_stress: Tensor  # [structures]
    pairs: Pairs | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def may_be_periodic(self) -> bool:
        """Off the CPU it is not looked up, since the host would have to wait for the answer."""
        return not self.pbc.is_cpu or bool(self.pbc.any())

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(**{name: value.to(device) for name, value in vars(self).items() if value is not None})

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """Apply a function to every tensor, those of the pairs too."""
        pairs = None if self.pairs is None else Pairs(*map(function, vars(self.pairs).values()))
        return Batch(pairs=pairs, **{name: function(value) for name, value in vars(self).items() if name != "pairs"})


def collate(structures: Sequence[Structure]) -> Batch:
    """Join structures into a batch that shares no memory with them."""
    items = list(structures)  # a Dataset decodes on every pass
    if not items:
        raise InputError("A batch needs at least one structure, but none was given.")
    sizes = np.array([len(s.numbers) for s in items], dtype=np.int64)
    no_stress = np.zeros((3, 3))
    arrays = {
        "numbers": np.concatenate([s.numbers for s in items]),
        "positions": np.concatenate([s.positions for s in items]),
        "structure": np.repeat(np.arange(len(items), dtype=np.int64), sizes),
        "sizes": sizes,
        "cell": np.array([s.cell for s in items]),
        "pbc": np.array([s.pbc for s in items]),
        "charge": np.array([s.charge for s in items], dtype=np.float64),
        "spin": np.array([s.spin for s in items], dtype=np.float64),
        "energy": np.array([0.0 if s.energy is None else s.energy for s in items], dtype=np.float64),
        "forces": np.concatenate([np.zeros(s.positions.shape) if s.forces is None else s.forces for s in items]),
        "stress": np.array([no_stress if s.stress is None else s.stress for s in items]),
        "has_energy": np.array([s.energy is not None for s in items]),
        "has_forces": np.array([s.forces is not None for s in items]),
        "has_stress": np.array([s.stress is not None for s in items]),
    }
    # Concatenation keeps a column-major layout, which kernels that take raw pointers would misread.
    return Batch(pairs=None, **{name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()})
