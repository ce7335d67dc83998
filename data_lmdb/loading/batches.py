"""Batches in a given order, built in this process or in workers."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from data_lmdb.batch import Batch
from data_lmdb.errors import InputError
from data_lmdb.loading.prefetch import prefetch
from data_lmdb.loading.workers import build_in_workers
from data_lmdb.neighbours.search import find_pairs
from data_lmdb.store.sets import StructureSet, as_set
from data_lmdb.structure import Structure


def load_batches(
    data: Sequence[Structure],
    batches: Iterable[np.ndarray],  # indices into data
    cutoff: float | None = None,
    workers: int = 0,
    device: torch.device | str = "cpu",
    **grouping: Any,
) -> Generator[Batch, None, None]:
    """One batch on `device` per array of indices, built by `workers` processes, or by this one if that is 0.

    With a cutoff (Å), each has the pairs that `find_pairs` gives for that cutoff and for `grouping`, which is its
    `reach` and `molecules`. For a GPU, a thread works ahead. Closing the generator ends it, and the workers.
    """
    with closing(load_on_host_and_device(data, batches, cutoff, workers, torch.device(device), grouping)) as loaded:
        yield from (on_device for _, on_device in loaded)


def load_on_host_and_device(
    data: Sequence[Structure],
    batches: Iterable[np.ndarray],
    cutoff: float | None,
    workers: int,
    device: torch.device,
    grouping: dict[str, Any],
) -> Generator[tuple[Batch, Batch], None, None]:
    """As `load_batches`, but each batch comes twice: on the CPU, and on the device."""
    if workers < 0:
        raise InputError(f"The number of workers is {workers}. Give 0 to load in this process, or more.")
    build = partial(_build, as_set(data), cutoff, grouping)
    built = build_in_workers(build, batches, workers) if workers else (build(indices) for indices in batches)
    with closing(built):
        if device.type == "cpu":
            yield from ((batch, batch) for batch in built)
        else:
            yield from prefetch(built, device)


def _build(data: StructureSet, cutoff: float | None, grouping: dict[str, Any], indices: np.ndarray) -> Batch:
    if not len(indices):
        raise InputError("A batch needs at least one structure, but none was given.")
    batch = data.batch(np.asarray(indices))
    if cutoff is None:
        return batch
    return replace(batch, pairs=find_pairs(batch, cutoff, **grouping))
