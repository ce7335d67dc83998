"""Several structures as one set of tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from data_lmdb.errors import InputError
from data_lmdb.labels import LABELS, Label, stated_weights
from data_lmdb.structure import Metadata, Structure


class _Tensors:
    """A dataclass of tensors, dicts of tensors, plain values and more such dataclasses."""

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Apply a function to every tensor or array, the nested ones too."""

        def mapped(value: Any) -> Any:
            if isinstance(value, (Tensor, np.ndarray)):
                return function(value)
            if isinstance(value, dict):
                return {name: function(tensor) for name, tensor in value.items()}
            return value.map(function) if isinstance(value, _Tensors) else value

        return type(self)(**{name: mapped(value) for name, value in vars(self).items()})

    def to(self, device: torch.device | str) -> Self:
        """The same with every tensor on this device."""
        return self.map(lambda tensor: tensor.to(device))

    def tensors(self) -> list[Tensor]:
        """Every tensor, the nested ones too, in a fixed order."""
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
    """Structures whose atoms are laid end to end. Real numbers are float64, in eV and Å.

    `labels`, `has` and `weights` have the same keys: energy, forces, stress, and any other label that some structure
    of the batch has.
    """

    numbers: Tensor  # [atoms]
    positions: Tensor  # [atoms, 3]
    structure: Tensor  # [atoms] index of each atom's structure, sorted
    sizes: Tensor  # [structures] atoms in each
    cell: Tensor  # [structures, 3, 3]
    pbc: Tensor  # [structures, 3]
    charge: Tensor  # [structures]
    spin: Tensor  # [structures]
    labels: dict[str, Tensor]  # each [atoms, ...] or [structures, ...]; zero where absent
    has: dict[str, Tensor]  # each [structures]; false where the label is absent or its weight is 0
    weights: dict[str, Tensor]  # each [structures], as `Structure.weight_of` gives them
    pairs: Pairs | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def _leaves(self) -> list[Any]:
        leaves = []
        for leaf in super()._leaves():
            leaves += [*leaf.keys(), *leaf.values()] if isinstance(leaf, dict) else [leaf]
        return leaves

    @property
    def energy(self) -> Tensor:  # [structures]
        """Short for `labels["energy"]`."""
        return self.labels["energy"]

    @property
    def forces(self) -> Tensor:  # [atoms, 3]
        """Short for `labels["forces"]`."""
        return self.labels["forces"]

    @property
    def stress(self) -> Tensor:  # [structures, 3, 3]
        """Short for `labels["stress"]`."""
        return self.labels["stress"]

    @property
    def has_energy(self) -> Tensor:  # [structures]
        """Short for `has["energy"]`."""
        return self.has["energy"]

    @property
    def has_forces(self) -> Tensor:  # [structures]
        """Short for `has["forces"]`."""
        return self.has["forces"]

    @property
    def has_stress(self) -> Tensor:  # [structures]
        """Short for `has["stress"]`."""
        return self.has["stress"]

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
    sizes = [len(item.numbers) for item in items]
    arrays = {
        "numbers": np.concatenate([item.numbers for item in items]),
        "positions": _row_major(np.concatenate([item.positions for item in items])),
        "sizes": np.array(sizes, dtype=np.int64),
        "cell": np.array([item.cell for item in items]),
        "pbc": np.array([item.pbc for item in items]),
        "charge": np.array([item.charge for item in items], dtype=np.float64),
        "spin": np.array([item.spin for item in items], dtype=np.float64),
    }
    labels, present = {}, {}
    for name, label in LABELS.items():
        values = [getattr(item, name) for item in items]
        is_present = [value is not None for value in values]
        if True in is_present:
            labels[name] = _joined(label, values, sizes)
        elif label.essential:
            rows = len(arrays["numbers"]) if label.per_atom else len(items)
            labels[name] = np.zeros((rows, *label.shape))
        else:
            continue
        present[name] = is_present
    return batch_from_arrays(arrays, labels, present, [item.metadata for item in items])


def batch_from_arrays(
    arrays: Mapping[str, np.ndarray],  # numbers, positions, sizes, cell, pbc, charge and spin, as `Batch` has them
    labels: Mapping[str, np.ndarray],  # zero where absent
    present: Mapping[str, Any],  # by label, [structures] booleans
    metadata: Sequence[Metadata],  # of each structure, for its weights; may be empty if there are none
) -> Batch:
    """A batch that takes over the memory of these row-major arrays."""
    weights = {name: np.array(present[name], dtype=np.float64) for name in labels}
    for index, entries in enumerate(metadata):
        if entries:
            for name, weight in stated_weights(entries).items():
                if name in weights:
                    weights[name][index] *= weight
    sizes = arrays["sizes"]
    return Batch(
        structure=torch.from_numpy(np.arange(len(sizes), dtype=np.int64).repeat(sizes)),
        labels={name: torch.from_numpy(values) for name, values in labels.items()},
        has={name: torch.from_numpy(values.astype(bool)) for name, values in weights.items()},
        weights={name: torch.from_numpy(values) for name, values in weights.items()},
        pairs=None,
        **{name: torch.from_numpy(array) for name, array in arrays.items()},
    )


def _joined(label: Label, values: list[Any], sizes: list[int]) -> np.ndarray:  # [atoms or structures, ...]
    """One label of all structures, with zeros where its value is None."""
    filled = [
        np.zeros(label.full_shape(atoms)) if value is None else value
        for value, atoms in zip(values, sizes, strict=True)
    ]
    return _row_major(np.concatenate(filled)) if label.per_atom else np.array(filled, dtype=np.float64)


def _row_major(array: np.ndarray) -> np.ndarray:
    """Concatenation keeps a column-major layout, which kernels that take raw pointers would misread."""
    return np.ascontiguousarray(array)
