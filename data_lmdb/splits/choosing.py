"""Choose structures at random, in whole groups, by a condition or from saved indices."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_lmdb.errors import InputError, located
from data_lmdb.splits.filters import Filter
from data_lmdb.splits.marks import SETS, mark_keys_among, mark_of, set_named
from data_lmdb.store.sets import as_set
from data_lmdb.structure import Metadata, Structure


def random_split(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices (rest, chosen) below `count`. With a `fraction` to choose above zero, neither is empty."""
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
    groups: dict[Any, int] = {}  # the number of each value's group
    membership = np.empty(len(data), dtype=np.int64)  # the group of each structure
    for index, structure in enumerate(as_set(data)):
        values = structure.properties()
        if key not in values:
            raise InputError(f"Structure {index} has no {key!r} to split by. It has {', '.join(sorted(values))}.")
        membership[index] = groups.setdefault(values[key], len(groups))
    if fraction and len(groups) < 2:
        raise InputError(f"A split by {key!r} needs 2 values of it, but there are {len(groups)}. Split at random.")
    # Sorted, so that the same groups are chosen whatever the order of the data.
    numbers = np.array([groups[value] for value in sorted(groups, key=repr)], dtype=np.int64)
    _, chosen_groups = random_split(len(groups), fraction, seed)
    chosen = np.isin(membership, numbers[chosen_groups])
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
    outside = indices[(indices < 0) | (indices >= count)]
    if len(outside):
        raise InputError(
            f"{path} holds the index {outside[0]}, but the data has structures 0 to {count - 1}. "
            "Check that it belongs to this data and counts from 0."
        )
    values, repeats = np.unique(indices, return_counts=True)
    if repeats.max() > 1:
        raise InputError(f"{path} holds the index {values[repeats.argmax()]} more than once. List each once.")
    return indices.astype(np.int64)


def select(data: Sequence[Structure], condition: str) -> np.ndarray:
    """Sorted indices of the structures that meet a condition such as "label == 'CC' and index % 13 < 8".

    `split` is a structure's mark, under whichever key and spelling the data has it.
    """
    with located(f"The condition {condition!r}"):
        chooser = Filter(condition)
        needs_structures = bool(chooser.names - {"index"})
        mark_keys = mark_keys_among(tuple(chooser.names))
        known_names = {"index", "atoms", "charge", "spin"}
        splits = set()
        chosen, failure = [], None
        for index in range(len(data)):
            values = data[index].properties() if needs_structures else {}
            if mark_keys:
                _respell_marks(values, mark_keys)
                splits.add(values.get("split"))
            known_names.update(values)
            values["index"] = index
            try:
                if chooser.holds(values):
                    chosen.append(index)
            except InputError as error:
                failure = failure or InputError(f"at structure {index}, {error}")
        # An unknown name is the likelier cause of a failure, but shows only after the last structure.
        unknown_names = chooser.names - known_names
        if len(data) and unknown_names:
            raise InputError(
                f"no structure has {', '.join(sorted(unknown_names))}. Use one of {', '.join(sorted(known_names))}, "
                "and put text in quotes."
            )
        # With a typing error, `split != 'tset'` would let the test set through.
        mistyped = chooser.unknown_sets - splits
        if mistyped and not splits.isdisjoint(SETS):
            raise InputError(f"{min(mistyped)!r} names no set. Write train, valid or test.")
        if failure:
            raise failure
    return np.array(chosen, dtype=np.int64)


def _respell_marks(values: Metadata, keys: tuple[str, ...]) -> None:
    """Spell the marks under these keys as `Filter` does, and let `split` stand for a mark under another key."""
    mark = mark_of(values)
    if mark:
        values.setdefault("split", mark)
    for key in keys:
        if key in values:
            values[key] = set_named(values[key]) or values[key]
