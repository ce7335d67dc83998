"""Several structures as one set of tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from data_lmdb.errors import InputError
from data_lmdb.structure import Structure


class _Tensors:
    """A dataclass of tensors, plain values and more such dataclasses."""

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Apply a function to every tensor or array, the nested ones too."""

        def mapped(value: Any) -> Any:
            if isinstance(value, _Tensors):
                return value.map(function)
            return function(value) if isinstance(value, Tensor | np.ndarray) else value

        return type(self)(**{name: mapped(value) for name, value in vars(self).items()})

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device))

    def tensors(self) -> list[Tensor]:
        return [value for value in self._leaves() if isinstance(value, Tensor)]

    def layout(self) -> tuple:
        """Everything but the numbers in the tensors."""
        return tuple([value.shape if isinstance(value, Tensor) else value for value in self._leaves()])

    def _leaves(self) -> list[Any]:
        leaves = []
        for value in vars(self).values():
            leaves += value._leaves() if isinstance(value, _Tensors) else [value]
        return leaves


@dataclass(frozen=True, eq=False)
class Pairs(_Tensors):
    """A half neighbour list: each pair once, with vector = positions[second] - positions[first] + shift @ cell."""

    first: Tensor  # [pairs] atom index in the batch
    second: Tensor  # [pairs]
    shift: Tensor  # [pairs, 3] whole cells
    cutoff: float | None = field(default=None, kw_only=True)  # Å, that they were found with, if that is known
    fragments: "Fragments | None" = field(default=None, kw_only=True)  # what these pairs join
    molecules: "Fragments | None" = field(default=None, kw_only=True)  # what the covalent bonds among them join

    def __len__(self) -> int:
        return len(self.first)

    def vectors(self, batch: "Batch") -> Tensor:  # [pairs, 3] Å, float64
        vectors = batch.positions.index_select(0, self.second) - batch.positions.index_select(0, self.first)
        return vectors + batch.translations(self.shift, self.first) if batch.may_be_periodic else vectors

    def lengths(self, batch: "Batch") -> np.ndarray:  # [pairs] Å
        """For a batch on the CPU, and without gradients. On a small molecule NumPy takes a third of torch's time."""
        positions, first = batch.positions.detach().numpy(), self.first.numpy()
        vectors = positions.take(self.second.numpy(), axis=0) - positions.take(first, axis=0)
        if batch.pbc.numpy().any():
            vectors += batch.translations(self.shift, self.first).detach().numpy()
        return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))

    def shorter_than(self, length: float, batch: "Batch") -> "Pairs":
        (kept,) = (self.lengths(batch) < length).nonzero()
        columns = (self.first, self.second, self.shift)
        return Pairs(*(torch.from_numpy(column.numpy().take(kept, axis=0)) for column in columns))


@dataclass(frozen=True, kw_only=True, eq=False)
class Links(_Tensors):
    """The pairs within reach that join two fragments, or a finite fragment and its own image.

    Fragments that links connect form a group, and each fragment has a seat in a table of [groups, largest_group].
    """

    pairs: Pairs
    unit: Tensor  # [links] Å, of the lengths of `Fragments`: 1, or for molecules the sum of two covalent radii
    seat: Tensor  # [fragments] counted row by row
    groups: int
    largest_group: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Fragments(_Tensors):
    """The connected parts of the neighbour graph. One that joins its own image is endless: a wire, a slab or bulk."""

    # Both in Å, or for molecules in sums of two covalent radii.
    joining: float  # pairs within it join atoms
    reach: float  # pairs within it link fragments
    of_atom: Tensor  # [atoms] index of each atom's fragment
    sizes: Tensor  # [fragments] atoms in each
    endless: Tensor | None  # [fragments]; None if no fragment is
    image: Tensor | None  # [atoms, 3] whole cells that make each finite fragment whole; None if none need moving
    links: Links | None  # None if there is no link

    def __len__(self) -> int:
        return len(self.sizes)

    def link_windings(self) -> Tensor:  # [links, 3] whole cells
        """A link can lead to another image of its second fragment than the one that `image` picks."""
        assert self.links is not None
        pairs = self.links.pairs
        return pairs.shift if self.image is None else pairs.shift + self.image[pairs.first] - self.image[pairs.second]


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch(_Tensors):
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

    def structures(self) -> Iterator[Structure]:
        """Their elements and geometry, on the host."""
        numbers, positions, cells, pbcs = (
            tensor.detach().cpu().numpy() for tensor in (self.numbers, self.positions, self.cell, self.pbc)
        )
        start = 0
        for size, cell, pbc in zip(self.sizes.tolist(), cells, pbcs, strict=True):
            atoms = slice(start, start + size)
            yield Structure(numbers=numbers[atoms], positions=positions[atoms], cell=cell, pbc=pbc)
            start += size

    def translations(
        self,
        cells: Tensor,  # [rows, 3] whole cells
        atoms: Tensor | slice = slice(None),  # [rows] an atom of each row's structure; by default a row is an atom
    ) -> Tensor:  # [rows, 3] Å
        if len(self) == 1:
            return cells.to(self.cell.dtype) @ self.cell[0]
        return (cells[:, :, None] * self.cell[self.structure[atoms]]).sum(1)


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
