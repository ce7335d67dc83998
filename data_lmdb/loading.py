"""Batches in a given order, built in this process or in workers."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from data_lmdb.batch import Batch, collate
from data_lmdb.dataset import Dataset
from data_lmdb.errors import InputError
from data_lmdb.neighbours.search import find_pairs
from data_lmdb.prefetch import prefetch
from data_lmdb.structure import Structure
from data_lmdb.views import Subset
from data_lmdb.workers import build_in_workers


def load_batches(
    data: Sequence[Structure],
    batches: Iterable[np.ndarray],  # indices into data
    cutoff: float | None = None,
    workers: int = 0,
    device: torch.device | str = "cpu",
    **grouping: Any,
) -> Generator[Batch, None, None]:
    """One batch per array of indices. Closing this ends the workers.

    With a cutoff (Å), each has the pairs that `find_pairs` gives for that cutoff and its `reach` and `molecules`.
    """
    if workers < 0:
        raise InputError(f"The number of workers is {workers}. Give 0 to load in this process, or more.")
    builder, device = _Builder(data, cutoff, grouping), torch.device(device)
    built = build_in_workers(builder, batches, workers) if workers else (builder(indices) for indices in batches)
    with closing(built):
        if device.type == "cuda":
            yield from prefetch(built, device)
        else:
            yield from (batch.to(device) for batch in built)


class _Builder:
    def __init__(self, data: Sequence[Structure], cutoff: float | None, grouping: dict[str, Any]) -> None:
        self._data, self._cutoff, self._grouping = data, cutoff, grouping

    def __call__(self, indices: np.ndarray) -> Batch:
        if not len(indices):
            raise InputError("A batch needs at least one structure, but none was given.")
        data, indices = self._data, np.asarray(indices)
        while isinstance(data, Subset):
            indices, data = data.indices[indices], data.data
        batch = data.batch(indices) if isinstance(data, Dataset) else collate([data[i] for i in indices.tolist()])
        if self._cutoff is None:
            return batch
        return replace(batch, pairs=find_pairs(batch, self._cutoff, **self._grouping))
