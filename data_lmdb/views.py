"""Sequences of structures that load each one only when it is asked for."""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import SupportsIndex, overload

import numpy as np

from data_lmdb.structure import Structure


class LazyStructures(Sequence[Structure]):
    """Indexing like a list's, on top of `__len__` and `_load`."""

    @abstractmethod
    def _load(self, index: int) -> Structure: ...

    @overload
    def __getitem__(self, index: SupportsIndex) -> Structure: ...

    @overload
    def __getitem__(self, index: slice) -> "Subset": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "Structure | Subset":
        count = len(self)
        if isinstance(index, slice):
            return Subset(self, np.arange(*index.indices(count)))
        position = operator.index(index)
        if not -count <= position < count:
            raise IndexError(f"Index {position} is outside these {count} structures.")
        return self._load(position % count)

    def __iter__(self) -> Iterator[Structure]:
        return map(self._load, range(len(self)))


class Subset(LazyStructures):
    """The structures of `data` at `indices`, in that order."""

    def __init__(self, data: Sequence[Structure], indices: Sequence[int] | np.ndarray) -> None:
        given = np.asarray(indices)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(f"Indices must be a flat sequence of integers, not {given.dtype} of shape {given.shape}.")
        self.data, self.indices = data, given.astype(np.int64)
        if len(outside := self.indices[(self.indices < -len(data)) | (self.indices >= len(data))]):
            raise IndexError(f"Index {outside[0]} is outside these {len(data)} structures.")

    def __len__(self) -> int:
        return len(self.indices)

    def _load(self, index: int) -> Structure:
        return self.data[int(self.indices[index])]
