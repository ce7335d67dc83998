"""What a neighbour search needs of a structure: a box, and few enough neighbours."""

from functools import lru_cache

import numpy as np

from data_lmdb.errors import InputError

MAX_NEIGHBOURS = 5_000  # per atom; diamond has 1,300 within 12 Å
MAX_COORDINATE = 1e8  # Å; cell shifts must fit vesin's 32-bit integers
BIN_STRIDES = np.array([1, 2**21, 2**42])  # one number for a bin; only bins millions of Å apart can share one
CHECK_UNITS = "Check that the positions, the cell and the cutoff are in Å."


def search_box(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """The periodic vectors, completed by unit vectors at right angles: the others may be zero or anything."""
    if not pbc.any():
        return np.eye(3)
    return _search_box(cell.astype(np.float64).tobytes(), pbc.astype(bool).tobytes())


@lru_cache(maxsize=8)  # one call of a model asks several times, and MD always for the same cell
def _search_box(cell_bytes: bytes, pbc_bytes: bytes) -> np.ndarray:
    cell, pbc = np.frombuffer(cell_bytes).reshape(3, 3), np.frombuffer(pbc_bytes, dtype=bool)
    box = cell.copy()
    if np.isfinite(cell[pbc]).all():
        _, singular_values, directions = np.linalg.svd(cell[pbc])
        if singular_values.min() > 1e-6:
            box[~pbc] = directions[len(singular_values) :]
            box.flags.writeable = False
            return box
    raise InputError(
        f"it is periodic (pbc={pbc.tolist()}), but its cell {cell.tolist()} lacks an independent vector for each "
        "periodic direction. Give the cell, or switch periodicity off for a molecule."
    )


def check_searchable(
    positions: np.ndarray, box: np.ndarray, pbc: np.ndarray, cutoff: float, advice: str = CHECK_UNITS
) -> None:
    """Refuse, in linear time, a structure whose list would fill memory. `advice` ends that message."""
    if not np.abs(positions).max(initial=0) < MAX_COORDINATE:
        raise InputError(f"a position is NaN or past the limit of {MAX_COORDINATE:g} Å. Check how it was made.")
    if len(positions) <= MAX_NEIGHBOURS and not pbc.any():
        return
    inverse = np.linalg.inv(box)
    heights = 1 / np.linalg.norm(inverse, axis=0)
    images_within_cutoff = np.prod(2 * cutoff / heights[pbc] + 1)  # at most, of each atom
    if len(positions) * images_within_cutoff <= MAX_NEIGHBOURS:
        return

    # Counting atoms in bins about one cutoff wide sees a dense lump in a large cell, which the mean density hides.
    widths = np.where(pbc, heights / np.maximum(1, heights // cutoff), cutoff)
    fractions = positions @ inverse
    bins = np.floor(np.where(pbc, fractions % 1, fractions) * heights / widths)
    _, occupancy = np.unique(bins.astype(np.int64) @ BIN_STRIDES, return_counts=True)
    density = (occupancy**2).sum() / len(positions) / widths.prod()  # as the average atom sees it
    neighbours = density * 4 / 3 * np.pi * cutoff**3
    if neighbours > MAX_NEIGHBOURS:
        raise InputError(
            f"it has about {neighbours:.2g} neighbours per atom within {cutoff:g} Å, past the limit of "
            f"{MAX_NEIGHBOURS:,}. {advice}"
        )
