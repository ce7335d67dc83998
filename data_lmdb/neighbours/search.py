"""Half neighbour lists that never truncate, from vesin or torch-cluster."""

from importlib.util import find_spec
from typing import Literal

import numpy as np
import torch
import vesin

from data_lmdb.batch import Batch, Pairs
from data_lmdb.errors import InputError, located
from data_lmdb.neighbours.fragments import USUAL_REACH, grouped
from data_lmdb.neighbours.limits import MAX_COORDINATE, MAX_NEIGHBOURS, check_searchable, search_box
from data_lmdb.structure import Structure

THREADED_ATOMS = 5_000  # smaller searches end too soon to share among threads


def find_pairs(
    batch: Batch,
    cutoff: float,
    method: Literal["auto", "vesin", "torch-cluster"] = "auto",
    reach: float | None = None,
    molecules: bool = False,
) -> Pairs:
    """Every pair closer than the cutoff (Å), once and sorted by the first atom, on the batch's device.

    They come with the fragments that they join, linked up to `reach` (Å; by default 1.5 cutoffs). An infinite reach
    leaves the fragments out. With `molecules`, the same is found for the covalent bonds among them.
    """
    if not 0 < cutoff < np.inf:
        raise InputError(f"The cutoff is {cutoff}. Give a positive length in Å.")
    if method == "auto":
        on_device = batch.positions.device.type != "cpu" and not batch.pbc.any() and find_spec("torch_cluster")
        method = "torch-cluster" if on_device else "vesin"
    if method not in ("vesin", "torch-cluster"):
        raise InputError(f"The neighbour method {method!r} is unknown. Choose auto, vesin or torch-cluster.")
    pairs = _vesin_pairs(batch, cutoff) if method == "vesin" else _cluster_pairs(batch, cutoff)
    pairs = grouped(batch, pairs, cutoff, reach or USUAL_REACH * cutoff, molecules)
    return pairs if batch.positions.is_cpu else pairs.to(batch.positions.device)


def check_neighbours(structure: Structure, cutoff: float) -> None:
    """Refuse now, without a search, what `find_pairs` would refuse later."""
    check_searchable(structure.positions, search_box(structure.cell, structure.pbc), structure.pbc, cutoff)


def _search_structure(
    positions: np.ndarray,  # [atoms, 3]
    cell: np.ndarray,  # [3, 3]
    pbc: np.ndarray,  # [3]
    cutoff: float,
) -> tuple[np.ndarray, np.ndarray]:  # [pairs, 2], [pairs, 3]
    """Atom indices and cell shifts of one structure's pairs, sorted by the first atom."""
    box = search_box(cell, pbc)
    check_searchable(positions, box, pbc, cutoff)
    threads = torch.get_num_threads() if len(positions) >= THREADED_ATOMS else 1
    search = vesin.NeighborList(cutoff=cutoff, full_list=False, sorted=True, n_threads=threads)
    indices, shifts = search.compute(positions, box, pbc, "PS")
    return indices, shifts


def _vesin_pairs(batch: Batch, cutoff: float) -> Pairs:
    positions, cells = (tensor.detach().cpu().double().numpy() for tensor in (batch.positions, batch.cell))
    pbcs = batch.pbc.cpu().numpy()
    all_indices, all_shifts, start = [], [], 0
    for index, size in enumerate(batch.sizes.tolist()):
        with located(f"Structure {index} of the batch"):
            indices, shifts = _search_structure(positions[start : start + size], cells[index], pbcs[index], cutoff)
        all_indices.append(indices + start)
        all_shifts.append(shifts)
        start += size
    first, second = torch.from_numpy(np.concatenate(all_indices).T.copy())
    shift = torch.from_numpy(np.concatenate(all_shifts, dtype=np.int64))
    return Pairs(first, second, shift)


def _cluster_pairs(batch: Batch, cutoff: float) -> Pairs:
    if batch.pbc.any():
        raise InputError("torch-cluster searches open systems only, but a structure is periodic. Choose vesin.")
    if find_spec("torch_cluster") is None:
        raise InputError("torch-cluster is not installed. Install range-e3[cluster], or choose vesin.")
    from torch_cluster import radius

    positions = batch.positions.detach()
    if len(positions) > MAX_NEIGHBOURS or not (positions.abs() < MAX_COORDINATE).all():
        for index, part in enumerate(positions.cpu().split(batch.sizes.tolist())):
            with located(f"Structure {index} of the batch"):
                check_searchable(part.numpy(), np.eye(3), np.zeros(3, dtype=bool), cutoff)

    # torch-cluster drops neighbours past its cap without a word, and on a GPU allocates the cap for every atom.
    cap = 128
    while True:
        first, second = radius(positions, positions, cutoff, batch.structure, batch.structure, max_num_neighbors=cap)
        if torch.bincount(first, minlength=1).max() < cap:
            break
        cap *= 2
    once = first < second
    first, order = first[once].sort(stable=True)
    return Pairs(first, second[once][order], first.new_zeros(len(first), 3))
