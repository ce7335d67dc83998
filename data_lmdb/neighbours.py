"""Half neighbour lists that never truncate, from vesin or torch-cluster."""

from importlib.util import find_spec
from typing import Literal

import numpy as np
import torch
import vesin

from data_lmdb.batch import Batch, Pairs
from data_lmdb.errors import InputError, located
from data_lmdb.structure import Structure

MAX_NEIGHBOURS = 5_000  # per atom; diamond has 1,300 within 12 Å
MAX_COORDINATE = 1e8  # Å; cell shifts must fit vesin's 32-bit integers
THREADED_ATOMS = 5_000  # smaller searches end too soon to share among threads


def find_pairs(batch: Batch, cutoff: float, method: Literal["auto", "vesin", "torch-cluster"] = "auto") -> Pairs:
    """Every pair closer than the cutoff (Å), once, on the batch's device."""
    if not 0 < cutoff < np.inf:
        raise InputError(f"The cutoff is {cutoff}. Give a positive length in Å.")
    if method == "auto":
        on_device = batch.positions.device.type != "cpu" and not batch.pbc.any() and find_spec("torch_cluster")
        method = "torch-cluster" if on_device else "vesin"
    if method == "vesin":
        return _vesin_pairs(batch, cutoff)
    if method == "torch-cluster":
        return _cluster_pairs(batch, cutoff)
    raise InputError(f"The neighbour method {method!r} is unknown. Choose auto, vesin or torch-cluster.")


def check_neighbours(structure: Structure, cutoff: float) -> None:
    """Refuse now, without a search, what `find_pairs` would refuse later."""
    _check_searchable(structure.positions, search_box(structure.cell, structure.pbc), structure.pbc, cutoff)


def _search_structure(
    positions: np.ndarray,  # [atoms, 3]
    cell: np.ndarray,  # [3, 3]
    pbc: np.ndarray,  # [3]
    cutoff: float,
) -> tuple[np.ndarray, np.ndarray]:  # [pairs, 2], [pairs, 3]
    """Atom indices and cell shifts of one structure's pairs, sorted by the first atom."""
    box = search_box(cell, pbc)
    _check_searchable(positions, box, pbc, cutoff)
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
    return Pairs(first, second, shift).to(batch.positions.device)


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
                _check_searchable(part.numpy(), np.eye(3), np.zeros(3, dtype=bool), cutoff)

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


def search_box(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """The periodic vectors, completed by unit vectors at right angles: the others may be zero or anything."""
    if not pbc.any():
        return np.eye(3)
    box = cell.copy()
    if np.isfinite(cell[pbc]).all():
        _, singular_values, directions = np.linalg.svd(cell[pbc])
        if singular_values.min() > 1e-6:
            box[~pbc] = directions[len(singular_values) :]
            return box
    raise InputError(
        f"it is periodic (pbc={pbc.tolist()}), but its cell {cell.tolist()} lacks an independent vector for each "
        "periodic direction. Give the cell, or switch periodicity off for a molecule."
    )


def _check_searchable(positions: np.ndarray, box: np.ndarray, pbc: np.ndarray, cutoff: float) -> None:
    """Refuse, in linear time, a structure whose list would fill memory."""
    if not np.abs(positions).max(initial=0) < MAX_COORDINATE:
        raise InputError(f"a position is NaN or past the limit of {MAX_COORDINATE:g} Å. Check how it was made.")
    if len(positions) <= MAX_NEIGHBOURS and not pbc.any():
        return
    inverse = np.linalg.inv(box)
    heights = 1 / np.linalg.norm(inverse, axis=0)
    if len(positions) * np.prod(2 * cutoff / heights[pbc] + 1) <= MAX_NEIGHBOURS:
        return

    # Counting atoms in bins about one cutoff wide sees a dense lump in a large cell, which the mean density hides.
    widths = np.where(pbc, heights / np.maximum(1, heights // cutoff), cutoff)
    fractions = positions @ inverse
    bins = np.floor(np.where(pbc, fractions % 1, fractions) * heights / widths)
    occupancy = np.unique(bins, axis=0, return_counts=True)[1]
    density = (occupancy**2).sum() / len(positions) / widths.prod()
    neighbours = density * 4 / 3 * np.pi * cutoff**3
    if neighbours > MAX_NEIGHBOURS:
        raise InputError(
            f"it has about {neighbours:.2g} neighbours per atom within {cutoff:g} Å, past the limit of "
            f"{MAX_NEIGHBOURS:,}. Check that the positions, the cell and the cutoff are in Å."
        )
