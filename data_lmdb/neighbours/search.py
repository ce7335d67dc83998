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
    leaves the fragments out. With `molecules`, the same is found for the covalent bonds among them. `method` auto
    takes torch-cluster, if it is installed, for open structures that are not on the CPU.
    """
    if not 0 < cutoff < np.inf:
        raise InputError(f"The cutoff is {cutoff}. Give a positive length in Å.")
    if method == "auto":
        open_on_a_device = not batch.positions.is_cpu and not batch.pbc.any()
        method = "torch-cluster" if open_on_a_device and find_spec("torch_cluster") else "vesin"
    if method not in ("vesin", "torch-cluster"):
        raise InputError(f"The neighbour method {method!r} is unknown. Choose auto, vesin or torch-cluster.")
    pairs = _vesin_pairs(batch, cutoff) if method == "vesin" else _cluster_pairs(batch, cutoff)
    pairs = grouped(batch, pairs, cutoff, reach or USUAL_REACH * cutoff, molecules)
    return pairs if batch.positions.is_cpu else pairs.to(batch.positions.device)


def check_neighbours(structure: Structure, cutoff: float) -> None:
    """Refuse now, without a search, what `find_pairs` would refuse later for this cutoff (Å)."""
    check_searchable(structure.positions, search_box(structure.cell, structure.pbc), structure.pbc, cutoff)


def _vesin_pairs(batch: Batch, cutoff: float) -> Pairs:
    all_indices, all_shifts = [], []
    for index, (atoms, positions, cell, pbc) in enumerate(batch.geometries()):
        with located(f"Structure {index} of the batch"):
            box = search_box(cell, pbc)
            check_searchable(positions, box, pbc, cutoff)
        threads = torch.get_num_threads() if len(positions) >= THREADED_ATOMS else 1
        search = vesin.NeighborList(cutoff=cutoff, full_list=False, sorted=True, n_threads=threads)
        indices, shifts = search.compute(positions, box, pbc, "PS")  # [pairs, 2], [pairs, 3]
        all_indices.append(indices + atoms.start)
        all_shifts.append(shifts)
    first, second = np.concatenate(all_indices).T.copy()
    shift = np.concatenate(all_shifts, dtype=np.int64)
    return Pairs(torch.from_numpy(first), torch.from_numpy(second), torch.from_numpy(shift))


def _cluster_pairs(batch: Batch, cutoff: float) -> Pairs:
    if batch.pbc.any():
        raise InputError("torch-cluster searches open systems only, but a structure is periodic. Choose vesin.")
    if find_spec("torch_cluster") is None:
        raise InputError("torch-cluster is not installed. Install range-e3[cluster], or choose vesin.")
    from torch_cluster import radius

    positions = batch.positions.detach()
    if len(positions) > MAX_NEIGHBOURS or not (positions.abs() < MAX_COORDINATE).all():
        for index, geometry in enumerate(batch.geometries()):
            with located(f"Structure {index} of the batch"):
                check_searchable(geometry.positions, np.eye(3), geometry.pbc, cutoff)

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
