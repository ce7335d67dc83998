"""Choose structures at random, in whole groups, by a condition or from saved indices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_lmdb.errors import InputError, located
from data_lmdb.splits.filters import Condition
from data_lmdb.structure import Structure


def random_split(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices (rest, chosen). With a fraction above zero, neither is empty."""
    if not 0 <= fraction < 1:
        raise InputError(f"The fraction to split off is {fraction}. Give at least 0 and less than 1, such as 0.1.")
    if fraction and count < 2:
        raise InputError(f"A split needs at least 2 structures, but there are {count}. Give more data.")
    if not 0 <= seed < 2**32:
        raise InputError(f"The seed of the split is {seed}. Give a whole number from 0 to {2**32 - 1}.")
    chosen = min(max(round(fraction * count), 1), count - 1) if fraction else 0
    # NumPy keeps this generator's stream the same across releases, so a published split stays the same.
    order = np.random.RandomState(seed).permutation(count)
    return np.sort(order[chosen:]), np.sort(order[:chosen])


def split_by(data: Sequence[Structure], key: str, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices (rest, chosen), with that fraction of the values of a metadata key, such as molecule, chosen."""
    groups: dict[Any, int] = {}
    membership = np.empty(len(data), dtype=np.int64)
    for index, structure in enumerate(data):
        if key not in (values := structure.properties()):
            raise InputError(f"Structure {index} has no {key!r} to split by. It has {', '.join(sorted(values))}.")
        membership[index] = groups.setdefault(values[key], len(groups))
    if fraction and len(groups) < 2:
        raise InputError(f"A split by {key!r} needs 2 values of it, but there are {len(groups)}. Split at random.")
    # Sorted, so that the same groups are chosen whatever the order of the data.
    numbers = np.array([groups[value] for value in sorted(groups, key=repr)], dtype=np.int64)
    chosen = np.isin(membership, numbers[random_split(len(groups), fraction, seed)[1]])
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def load_indices(path: str | Path, count: int) -> np.ndarray:
    """Distinct indices below `count`, in the file's order: a .npy array, or text with spaces, commas or new lines."""
    try:
        if Path(path).suffix.lower() == ".npy":
            # Mapping refuses both pickles and a header that claims more than the file holds.
            indices = np.array(np.lib.format.open_memmap(path, mode="r"))
        else:
            words = Path(path).read_text(encoding="utf-8-sig").replace(",", " ").split()
            indices = np.array([int(word) for word in words], dtype=np.int64)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} cannot be read as indices ({error}). Give whole numbers, as .npy or text.") from None
    if indices.ndim != 1 or indices.dtype.kind not in "iu" or not indices.size:
        raise InputError(f"{path} holds {indices.dtype} of shape {indices.shape}. Give a flat list of whole numbers.")
    if len(outside := indices[(indices < 0) | (indices >= count)]):
        raise InputError(
            f"{path} holds the index {outside[0]}, but the data has structures 0 to {count - 1}. "
            "Check that it belongs to this data and counts from 0."
        )
    values, repeats = np.unique(indices, return_counts=True)
    if repeats.max() > 1:
        raise InputError(f"{path} holds the index {values[repeats.argmax()]} more than once. List each once.")
    return indices.astype(np.int64)


def select(data: Sequence[Structure], condition: str) -> np.ndarray:
    """Sorted indices of the structures that meet a condition such as "label == 'CC' and index % 13 < 8"."""
    with located(f"The condition {condition!r}"):
        test = Condition(condition)
        known, chosen, failure = {"index", "atoms", "charge", "spin"}, [], None
        for index in range(len(data)):
            # A condition on the index alone loads no structure.
            values = {**(data[index].properties() if test.names - {"index"} else {}), "index": index}
            known.update(values)
            try:
                if test.holds(values):
                    chosen.append(index)
            except InputError as error:
                failure = failure or InputError(f"at structure {index}, {error}")
        # An unknown name is the likelier cause of a failure, but shows only after the last structure.
        if len(data) and (unknown := test.names - known):
            raise InputError(
                f"no structure has {', '.join(sorted(unknown))}. Use one of {', '.join(sorted(known))}, "
                "and put text in quotes."
            )
        if failure:
            raise failure
    return np.array(chosen, dtype=np.int64)
