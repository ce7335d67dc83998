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
    """Cut `order` into consecutive batches within both limits. A structure with more than `atoms` goes alone."""
    for name, limit in (("structures", structures), ("atoms", atoms)):
        if limit is not None and limit < 1:
            raise InputError(f"A batch is limited to {limit} {name}. Give at least 1, or no limit.")
    order = np.array(order, dtype=np.int64)
    count = len(order)
    step = max(min(structures or count, count), 1)
    if atoms is None:
        bounds = np.append(np.arange(0, count, step), count)
    else:
        before = np.append(0, np.cumsum(np.asarray(sizes)[order], dtype=np.int64))
        reach = np.searchsorted(before, before + min(atoms, before.item(-1)), side="right") - 1
        starts = array("q", [0])
        while (start := starts[-1]) < count:
            starts.append(min(max(reach.item(start), start + 1), start + step))
        bounds = np.array(starts)
    return _Plan(order, bounds[:-1], bounds[1:])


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
