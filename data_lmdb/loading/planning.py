"""Which structures go into which batch, decided from their atom counts alone."""

from array import array
from collections.abc import Sequence
from typing import overload

import numpy as np

from data_lmdb.errors import InputError


def plan_batches(
    sizes: np.ndarray,  # [structures] atoms in each
    order: Sequence[int] | np.ndarray,  # indices into sizes
    structures: int | None,
    atoms: int | None,
) -> Sequence[np.ndarray]:
    """Cut `order` into consecutive batches of at most so many `structures` and `atoms`; None is no limit.

    A structure with more than `atoms` goes alone.
    """
    for name, limit in (("structures", structures), ("atoms", atoms)):
        if limit is not None and limit < 1:
            raise InputError(f"A batch is limited to {limit} {name}. Give at least 1, or no limit.")
    order = np.array(order, dtype=np.int64)
    count = len(order)
    most_structures = max(min(structures or count, count), 1)
    if atoms is None:
        bounds = np.append(np.arange(0, count, most_structures), count)
    else:
        bounds = _bounds_within(np.asarray(sizes)[order], most_structures, atoms)
    return _Plan(order, bounds[:-1], bounds[1:])


def _bounds_within(sizes: np.ndarray, most_structures: int, most_atoms: int) -> np.ndarray:  # [batches + 1]
    """Where each batch starts, and where the last one stops."""
    atoms_before = np.append(0, np.cumsum(sizes, dtype=np.int64))
    budget = min(most_atoms, atoms_before.item(-1))  # so that the sum below cannot overflow
    # For each start, the stop of the longest batch within the budget.
    stops = np.searchsorted(atoms_before, atoms_before + budget, side="right") - 1
    bounds = array("q", [0])
    start, count = 0, len(sizes)
    while start < count:
        stop = max(stops.item(start), start + 1)
        start = min(stop, start + most_structures)
        bounds.append(start)
    return np.array(bounds)


class _Plan(Sequence[np.ndarray]):
    """Views made on demand: a million small arrays would take over 100 MB."""

    def __init__(self, order: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self._order, self._starts, self._stops = order, starts, stops

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, index: slice) -> "_Plan": ...

    def __getitem__(self, index: int | slice) -> "np.ndarray | _Plan":
        if isinstance(index, slice):
            return _Plan(self._order, self._starts[index], self._stops[index])
        return self._order[self._starts[index] : self._stops[index]]
